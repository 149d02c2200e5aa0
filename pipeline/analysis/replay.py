"""Converts one episode to the content of `replay.json`, which the report animates."""

from typing import Any

import torch
from torch import Tensor

from pipeline.communication.traffic import Traffic
from pipeline.envs.contract import Scene
from pipeline.training.segment import Segment, shift_forward
from pipeline.trees import index_tree

MAX_REPLAY_STEPS = 200
MAX_LINKS = 128  # lines drawn in one step; a full broadcast has A² of them


def create_replay(segment: Segment, scene: Scene | None, min_delay: int = 0) -> dict[str, Any]:
    """Use the episode in the first environment of `segment`, which must have its traffic."""
    row_count = min(int(segment.episode_lengths[0]) + 1, MAX_REPLAY_STEPS)
    segment = index_tree(segment, (slice(row_count), slice(1)))
    alive, positions = segment.view.alive, segment.view.positions
    if positions is None or positions.shape[3] < 2:  # arrange the agents on a circle
        angles = torch.arange(alive.shape[2]) * (2 * torch.pi / alive.shape[2])
        positions = torch.stack([-angles.cos(), angles.sin()], 1).expand(*alive.shape, 2)
    shown, positions = (alive | segment.continues)[:, 0].cpu(), positions[:, 0, :, :2].cpu().clone()
    for row in range(1, len(positions)):  # a view holds zeros for an absent agent, which keeps its last position here
        is_missing = ~shown[row] & (positions[row] == 0).all(1)
        positions[row, is_missing] = positions[row - 1, is_missing]
    shown[-1] |= shift_forward(segment.terminated)[-1, 0].cpu()  # agents that end with the episode stay visible
    if scene is None:
        low, high = map(float, (positions[shown] if shown.any() else positions).aminmax())
        margin = (high - low) / 6 or 1
        scene = Scene(low - margin, high + margin, margin / 4)
    assert segment.traffic is not None
    steps = [index_tree(segment.traffic, slice(step, step + 1)) for step in range(len(alive))]
    return {
        "scene": {name: _convert_to_json(part) for name, part in scene._asdict().items()},
        "positions": _convert_to_json(positions),
        "shown": shown.tolist(),
        "new": (alive & ~segment.continues)[:, 0].tolist(),
        "senders": [traffic.sent.flatten().nonzero()[:, 0].tolist() for traffic in steps],
        "links": [_list_links(traffic, min_delay) for traffic in steps],
    }


def _list_links(traffic: Traffic, min_delay: int) -> list[list[int]]:
    """Return evenly spaced (sender, receiver) pairs of one step: groups, or packets that arrive after `min_delay`."""
    links = traffic.compute_matrix(min_delay).nonzero()[:, 2:]
    links = links[links[:, 0] != links[:, 1]]
    return links[:: 1 + len(links) // MAX_LINKS].tolist()


def _convert_to_json(value: Tensor | float | None) -> Any:
    return value.double().round(decimals=3).tolist() if isinstance(value, Tensor) else value

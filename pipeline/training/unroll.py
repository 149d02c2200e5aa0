"""Recomputes the forward pass on recorded observations."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from pipeline.envs.contract import View
from pipeline.models.team import Carry, CommunicationConfig, Team, TeamInputs, TeamOutput
from pipeline.runtime import create_generator
from pipeline.training.collector import Rollout, Step, create_rollout
from pipeline.training.segment import Segment
from pipeline.trees import concatenate_trees, index_tree

RowCallback = Callable[[TeamOutput, View], None]


def unroll(team: Team, inputs: TeamInputs, carry: Carry) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the normalized observations, thoughts, messages and features, with gradients through the channel."""
    length, outputs = len(inputs.continues), []
    stride = length if team.core.is_time_parallel else 1
    for start in range(0, length, stride):
        output, carry = team(index_tree(inputs, slice(start, start + stride)), carry)
        outputs.append((output.observation, output.thought, output.message, output.features))
    return concatenate_trees(outputs) if len(outputs) > 1 else outputs[0]


@torch.no_grad()
def predict_gains(team: Team, rollout: Rollout) -> Tensor:
    """Return the initiator's gain for each action of `rollout`, under the team's current weights."""
    active = rollout.segment.active
    _, thought, message, _ = unroll(team, rollout.inputs, index_tree(rollout.carry, slice(active.shape[1])))
    return team.predict_gain(thought, message, rollout.feedback).gain[active]


@torch.no_grad()
def replay_segment(
    team: Team,
    segment: Segment,
    communication: CommunicationConfig,
    generator: torch.Generator,
    *,
    carry: Carry | None = None,
    segment_length: int | None = None,
    on_step: RowCallback | None = None,
) -> Rollout:
    """Run `team` step by step on the segment's observations.

    The recorded traffic is used if there is one, and otherwise `communication`. The actions stay as recorded.
    """
    row_count, *shape = segment.continues.shape
    carries, steps = [carry or team.create_carry(*shape)], []
    for index, (row, output, entering) in enumerate(iterate_rows(team, segment, carries[0], communication, generator)):
        if 0 < index < row_count - 1 and index % (segment_length or row_count) == 0:
            carries.append(entering)
        steps.append(Step(row._replace(traffic=output.traffic), output.feedback, output.observation, output.features))
        if on_step:
            on_step(output, row.view)
    return create_rollout(team, steps, concatenate_trees(carries), {})


@torch.no_grad()
def iterate_rows(
    team: Team, segment: Segment, carry: Carry, communication: CommunicationConfig, generator: torch.Generator
) -> Iterator[tuple[Segment, TeamOutput, Carry]]:
    """Yield each row of `segment`, the team's output on it, and the carry that enters it."""
    for index in range(len(segment.continues)):
        row = index_tree(segment, slice(index, index + 1))
        output, next_carry = team(TeamInputs(row.view, row.continues, row.traffic), carry, communication, generator)
        yield row, output, carry
        carry = next_carry


@torch.no_grad()
def evaluate_actions(team: Team, segment: Segment, carry: Carry | None = None) -> tuple[Tensor, Tensor]:
    """Return the team's log-probabilities of the segment's actions, and its critic's values."""
    communication, generator = CommunicationConfig(team.gate), create_generator(team.device, 0)
    rollout = replay_segment(team, segment, communication, generator, carry=carry)
    log_prob = team.action_head(rollout.features, segment.view.mask).compute_log_prob(segment.action)
    assert rollout.segment.value is not None
    return torch.where(segment.active, log_prob, 0), rollout.segment.value


@torch.no_grad()
def score_logs(
    team: Team,
    segments: Iterable[Segment],
    communication: CommunicationConfig,
    seed: int,
    *,
    on_step: RowCallback | None = None,
) -> dict[str, Tensor]:
    """Return metrics for each logged episode. `action_error` compares the likeliest actions with the logged ones."""
    results, generator = [], create_generator(team.device, seed)
    for segment in segments:
        rollout = replay_segment(team, segment._replace(traffic=None), communication, generator, on_step=on_step)
        mode = team.action_head(rollout.features, segment.view.mask).compute_mode()
        errors = team.action_head.compute_distance(mode, segment.action, segment.view.mask) * segment.active
        assert rollout.segment.traffic is not None
        counts, agent_steps = rollout.segment.traffic.message_count.sum(2).float(), segment.active.sum((0, 2)).float()
        metrics = {"action_error": errors.sum((0, 2)) / agent_steps, "steps": segment.episode_lengths.float()}
        results.append(
            metrics | {"agent_steps": agent_steps, "messages": counts.sum(0), "peak_messages": counts.amax(0)}
        )
    return concatenate_trees(results)

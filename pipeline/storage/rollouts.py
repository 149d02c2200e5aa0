"""Rollouts as Parquet, with one row for each live agent and step. `docs/formats.md` lists the columns."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.communication.traffic import PADDING_INDEX, Groups, Inbox, Traffic
from pipeline.envs.contract import View
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.storage.columns import decode_column, decode_ragged, encode_column, encode_ragged, insert_nulls
from pipeline.storage.parquet import KEYS, prefix_errors, read_header, read_table, verify_parts, write_parts
from pipeline.storage.rows import BatchSize, RowIndex, measure_episodes, plan_batches, slice_batches
from pipeline.training.segment import Segment, shift_forward
from pipeline.trees import index_tree, scatter_rows, tree_map

KIND = "rollouts"
MAX_PART_VALUES = 2**26


def write_rollouts(segments: Iterable[Segment], directory: Path, spec: Spec, team_fingerprint: str | None) -> None:
    """Write segments of whole episodes. `team_fingerprint` identifies the team whose values they hold."""

    def encode_parts() -> Iterator[tuple[pa.Table, dict[str, Any]]]:
        first_episode = 0
        for segment in segments:
            _, episode_count, agent_count = segment.reward.shape
            value_counts: list[int] = []
            tree_map(lambda tensor, counts=value_counts: counts.append(tensor[:, 0].numel()), segment)
            part_episodes = max(1, MAX_PART_VALUES // sum(value_counts))
            for start in range(0, episode_count, part_episodes):
                part = index_tree(segment, (slice(None), slice(start, start + part_episodes)))
                if part.active.any():
                    header = {"agents": agent_count, "team": team_fingerprint}
                    yield encode_segment(part, spec, first_episode + start), header
            first_episode += episode_count

    write_parts(encode_parts(), directory, KIND)


def read_rollouts(
    directory: Path, spec: Spec, protocol: str, batch_steps: int, device: torch.device
) -> Iterator[Segment]:
    """Yield the batches of `plan_batches`, which do not depend on how the episodes are split into parts."""
    parts = verify_parts(directory, KIND)
    for table, rows in iterate_batches(parts, map(read_table, parts), batch_steps):
        with prefix_errors(directory):
            segment = decode_segment(table, rows, spec, protocol)
        yield tree_map(lambda tensor: tensor.to(device), segment)


def measure_batches(directory: Path, batch_steps: int) -> list[int]:
    """Return the environment steps of each batch that `read_rollouts` yields."""
    return [batch.step_count for batch in plan_batches(_read_sizes(verify_parts(directory, KIND)), batch_steps)]


def iterate_batches(
    parts: Sequence[Path], tables: Iterable[pa.Table], batch_steps: int
) -> Iterator[tuple[pa.Table, RowIndex]]:
    """Regroup `tables`, which have the rows of `parts`, into batches."""
    agent_count, *others = {read_header(part, KIND).get("agents", 0) for part in parts}
    if others:
        raise ParleyError(f"{parts[0].parent} mixes parts of {agent_count} and of {others[0]} agents")
    for table in slice_batches(tables, plan_batches(_read_sizes(parts), batch_steps)):
        with prefix_errors(parts[0].parent):
            rows = RowIndex.from_table(table, agent_count)
        yield table, rows


def _read_sizes(parts: Sequence[Path]) -> Iterator[BatchSize]:
    for part in parts:
        table = read_table(part, KEYS)
        with prefix_errors(part):
            episode, step = (decode_column(table, key, (), torch.long) for key in ("episode", "step"))
        yield from measure_episodes(episode, step)


def encode_segment(segment: Segment, spec: Spec, first_episode: int = 0) -> pa.Table:
    env, step, agent = segment.active.transpose(0, 1).nonzero().unbind(1)
    row = index_tree(segment._replace(traffic=None), (step, env, agent))
    action = row.action if spec.actions.low else row.action.long().squeeze(1)
    traffic = {} if segment.traffic is None else _encode_traffic(segment.traffic, (step, env, agent), row.truncated)
    tensors = {
        "episode": env + first_episode,
        "step": step,
        "agent": agent,
        "action": action,
        "log_prob": row.log_prob,
        "reward": row.reward,
        "terminated": row.terminated,
        "truncated": row.truncated,
        "initiator": None if segment.traffic is None else segment.traffic.sent[step, env, agent],
        **row.view.observation,
        "action_mask": row.view.mask,
        "position": row.view.positions,
        "neighbours": row.view.neighbours,
        "value": row.value,
        "state": row.view.state,
    }
    texts = {name for name, field in spec.fields.items() if field.kind == "text"}
    columns = {name: encode_column(values, name in texts) for name, values in tensors.items() if values is not None}
    final_index = index_tree((step + 1, env, agent), row.truncated)
    for name, dense in (segment.view.observation | {"value": segment.value, "state": segment.view.state}).items():
        if dense is not None:
            columns[f"final_{name}"] = insert_nulls(encode_column(dense[final_index], name in texts), row.truncated)
    return pa.table(columns | traffic)


def _encode_traffic(traffic: Traffic, index: tuple[Tensor, ...], truncated: Tensor) -> dict[str, pa.Array]:
    columns = {"message_count": encode_column(traffic.message_count[index].long())}
    if isinstance(traffic.routing, Groups):
        members, lost, seed = index_tree(traffic.routing, index)
        columns["group"] = encode_ragged(members, members != PADDING_INDEX)
        if lost is not None:
            columns["lost"] = encode_ragged(lost, members != PADDING_INDEX)
        if seed is not None:
            columns["channel_seed"] = encode_column(seed)
    elif traffic.routing is not None:
        age, sender, valid = traffic.routing
        sender = torch.arange(valid.shape[3], device=valid.device) if sender is None else sender
        final_index = index_tree((index[0] + 1, *index[1:]), truncated)
        for name, entries in {"cache_sender": sender, "cache_age": age}.items():
            dense = entries.int().expand_as(valid)
            columns[name] = encode_ragged(dense[index], valid[index])
            columns[f"final_{name}"] = insert_nulls(encode_ragged(dense[final_index], valid[final_index]), truncated)
    return columns


def decode_segment(table: pa.Table, rows: RowIndex, spec: Spec, protocol: str, *, is_partial: bool = False) -> Segment:
    """Return a segment on the CPU. With `is_partial`, `table` may lack observations, actions and the state."""
    names = set(table.column_names)
    truncated = decode_column(table, "truncated", (), torch.bool)

    def decode(name: str, shape: tuple[int, ...] | None, dtype: torch.dtype, has_final: bool = False) -> Tensor:
        values, final = decode_column(table, name, shape, dtype).numpy(), f"final_{name}"
        dense = np.zeros((math.prod(rows.shape), *values.shape[1:]), values.dtype)  # torch cannot scatter uint16
        if name in spec.fields and any(first := spec.fields[name].first):  # an absent agent has valid ids too
            dense[:] = np.resize(first, values.shape[1:])
        dense[rows.indices.numpy()] = values
        next_indices, given = rows.next_indices.numpy(), truncated.numpy()
        if has_final:  # the agent's last row is the default for a missing final value
            dense[next_indices[given]] = values[given]
        if has_final and final in names and (given := given & table[final].is_valid().to_numpy()).any():
            finals = table.select([*KEYS, final]).filter(given)
            dense[next_indices[given]] = decode_column(finals, final, shape, dtype).numpy()
        return torch.from_numpy(dense).unflatten(0, rows.shape)

    def decode_optional(name: str, *arguments: Any) -> Tensor | None:
        return decode(name, *arguments) if name in names else None

    alive, terminated = rows.scatter(torch.ones_like(truncated)), decode("terminated", (), torch.bool)
    mask = decode_optional("action_mask", None, torch.bool)
    if mask is not None and mask.shape[3] not in (sum(spec.actions.branches), spec.actions.mask_size):
        raise ParleyError(f"the column action_mask has {mask.shape[3]} values; expected {spec.actions.mask_size}")
    view = View(
        observation={
            name: decode(name, field.shape, getattr(torch, field.dtype), has_final=True)
            for name, field in spec.fields.items()
            if name in names or not is_partial
        },
        alive=alive,
        mask=mask,
        state=decode("state", (spec.state_size,), torch.float, True) if spec.state_size and not is_partial else None,
        positions=decode_optional("position", None, torch.float),
        neighbours=_decode_indices(table, rows, "neighbours") if "neighbours" in names else None,
    )
    return Segment(
        view=view,
        continues=shift_forward(alive & ~terminated),
        traffic=_decode_traffic(table, rows, protocol),
        action=torch.zeros(*alive.shape, 0) if is_partial else decode("action", (spec.actions.size,), torch.float),
        reward=decode("reward", (), torch.float),
        terminated=terminated,
        truncated=rows.scatter(truncated),
        log_prob=decode_optional("log_prob", (), torch.float),
        value=decode_optional("value", (), torch.float, True),
    )


def _decode_indices(table: pa.Table, rows: RowIndex, name: str) -> Tensor:
    values, indices = decode_ragged(table, name, PADDING_INDEX, torch.long), rows.indices
    if (final := f"final_{name}") in table.column_names:
        truncated = decode_column(table, "truncated", (), torch.bool)
        finals = decode_ragged(table, final, PADDING_INDEX, torch.long)[truncated]
        width = max(values.shape[1], finals.shape[1])
        values = torch.cat([pad(part, (0, width - part.shape[1]), value=PADDING_INDEX) for part in (values, finals)])
        indices = torch.cat([indices, rows.next_indices[truncated]])
    return scatter_rows(values, indices, rows.shape, PADDING_INDEX)


def _decode_traffic(table: pa.Table, rows: RowIndex, protocol: str) -> Traffic | None:
    def decode(name: str, dtype: torch.dtype) -> Tensor:
        return rows.scatter(decode_column(table, name, (), dtype))

    names = set(table.column_names)
    routing: Inbox | Groups | None = None
    if protocol == "broadcast" and "cache_sender" in names:
        sender, age = _decode_indices(table, rows, "cache_sender"), _decode_indices(table, rows, "cache_age")
        if not torch.equal(sender == PADDING_INDEX, age < 0):
            raise ParleyError("cache_age must hold one age of at least 0 for each entry of cache_sender")
        valid = sender != PADDING_INDEX
        routing = Inbox(age * valid, sender * valid, valid)
    elif protocol == "groups" and "group" in names:
        members, lost = _decode_indices(table, rows, "group"), None
        if "lost" in names:
            lost = rows.scatter(decode_ragged(table, "lost", False, torch.bool))
            lost = pad(lost, (0, members.shape[3] - lost.shape[3]))
        routing = Groups(members, lost, decode("channel_seed", torch.long) if "channel_seed" in names else None)
        if "message_count" not in names:  # version 1: one message for each agent that is in any group
            shifted = (members.flatten(2) + 1).clamp(0, rows.shape[2])
            is_member = shifted.new_zeros(*rows.shape[:2], rows.shape[2] + 1).scatter(2, shifted, 1)
            return Traffic(members[..., 0] != PADDING_INDEX, is_member[..., 1:], routing)
    elif not {"initiator", "message_count"} <= names or {"group", "cache_sender"} & names:
        return None
    traffic = Traffic(decode("initiator", torch.bool), decode("message_count", torch.long), routing)
    return None if routing is None and traffic.sent.any() else traffic

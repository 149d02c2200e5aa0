"""A user's logs, in any row order, as validated batches of whole episodes."""

import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from gymnasium import spaces

from pipeline.communication.traffic import PADDING_INDEX, Groups
from pipeline.envs.spaces import get_id_ranges, is_continuous, iterate_leaves
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.params import MAX_STEPS
from pipeline.storage.columns import check_rows, decode_column, decode_ragged
from pipeline.storage.log_files import LogFragment, open_fragments
from pipeline.storage.parquet import KEYS, prefix_errors
from pipeline.storage.rollouts import decode_segment
from pipeline.storage.rows import RowIndex, measure_episodes, plan_batches, slice_batches
from pipeline.training.segment import Segment
from pipeline.trees import tree_map

REQUIRED = ["action", "reward", "terminated", "truncated"]
AGENT_LISTS = ["neighbours", "group", "cache_sender", "final_cache_sender"]
TRAFFIC = ["initiator", "message_count", "lost", "channel_seed", "cache_age", "final_cache_age"]
OPTIONAL = ["log_prob", "action_mask", "position", *AGENT_LISTS, *TRAFFIC]
SCAN_VALUES = 2**25  # loaded by one scan of the files
HELD_OUT_SHARE = 0.1
BOUND_TOLERANCE = 1e-6

Split = Literal["all", "training", "held_out"]


def read_logs(
    source: Path, vector_env: VectorEnv, protocol: str, split: Split, batch_steps: int, device: torch.device
) -> Iterator[Segment]:
    """Yield the batches of `plan_batches`. Only the keys of all rows are in memory at once."""
    spec = vector_env.spec
    required, optional = [*REQUIRED, *spec.fields], [*OPTIONAL, *(f"final_{name}" for name in spec.fields)]
    optional += ["state", "final_state"] if spec.state_size else []
    texts = [prefix + name for name, field in spec.fields.items() if field.kind == "text" for prefix in ("", "final_")]
    fragments = list(open_fragments(source, [*KEYS, *required], optional))
    keys = _read_keys(fragments)
    with prefix_errors(source):
        keys = _index_rows(keys, vector_env, split, any(set(AGENT_LISTS) & set(item.columns) for item in fragments))

    def read_chunk(chunk: pd.DataFrame) -> pa.Table:
        tables, positions = [], chunk.groupby("fragment").indices
        for index, selected in positions.items():
            with prefix_errors(fragments[index].path):
                table = fragments[index].read([*required, *optional], texts, chunk.row.to_numpy()[selected])
            empty = [name for name in optional if name in table.column_names and _is_empty(table[name])]
            tables.append(table.drop_columns(empty))
        with prefix_errors(source):
            table = pa.concat_tables(tables, promote_options="permissive")
        table = table.take(np.concatenate(list(positions.values())).argsort())
        for name in chunk:
            table = table.append_column(name, pa.array(chunk[name]))
        return table

    batches = plan_batches(
        measure_episodes(*(torch.tensor(keys[key].to_numpy()) for key in ("env", "time"))), batch_steps
    )
    row_count = max(1, SCAN_VALUES // spec.row_size)
    chunks = (read_chunk(keys[start : start + row_count]) for start in range(0, len(keys), row_count))
    for table in slice_batches(chunks, batches):
        with prefix_errors(source):
            segment = _decode_batch(table, vector_env, protocol)
        yield tree_map(lambda tensor: tensor.to(device), segment)


def _is_empty(column: pa.ChunkedArray) -> bool:
    return pc.all(pc.is_null(column, nan_is_null=True)).as_py()


def _read_keys(fragments: list[LogFragment]) -> pd.DataFrame:
    """Return the keys and the location of each row. `is_own` marks rollouts that Parley wrote."""
    frames = []
    for index, fragment in enumerate(fragments):
        with prefix_errors(fragment.path):
            table = fragment.read([*KEYS, "reward"], ["episode", "agent"])
            is_blank = table["step"].is_null().to_numpy() & table["reward"].is_null().to_numpy()  # as in spreadsheets
            if not len(table := table.filter(~is_blank)):
                continue
            frame = {"step": decode_column(table, "step", (), torch.long).numpy(), "row": np.flatnonzero(~is_blank)}
            for key in ("episode", "agent"):
                encoded = table[key].combine_chunks().dictionary_encode("encode")
                ids = np.array([_normalize_id(value) for value in encoded.dictionary.to_pylist()], object)
                frame[key] = ids[encoded.indices.to_numpy()]
                check_rows(table, frame[key] == "", f"{key} is empty or NaN")
        is_own = b"parley" in (fragment.schema.metadata or {})
        frames.append(pd.DataFrame(frame).assign(fragment=index, is_own=is_own).astype({"episode": "O", "agent": "O"}))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _normalize_id(value: Any) -> int | str:
    """Return the same id for 7, 7.0 and "7", as different files may store it."""
    value = value.hex() if isinstance(value, bytes) else value
    text = "" if value is None or value != value else unicodedata.normalize("NFC", str(value).strip())
    return int(match[1]) if (match := re.fullmatch(r"(0|-?[1-9][0-9]{0,99})(\.0+)?", text)) else text


def _index_rows(keys: pd.DataFrame, vector_env: VectorEnv, split: Split, has_agent_lists: bool) -> pd.DataFrame:
    """Return the sorted rows of `split`, with their indices in a segment: `env`, `time` and `slot`."""
    if keys.empty:
        raise ParleyError("it holds no rows; expected Parquet or CSV files")
    (env, episodes), (agent, agents) = (pd.factorize(keys[key], sort=True) for key in ("episode", "agent"))
    ids = {"episode": (env, episodes), "agent": (agent, agents)}
    keys = keys.assign(
        **{key: pd.Categorical.from_codes(codes, list(map(str, names))) for key, (codes, names) in ids.items()}
    )
    keys = keys.assign(env=env, time=keys.step - keys.step.groupby(env).transform("min") * ~keys.is_own, slot=agent)

    agent_count, roster = vector_env.env.agents, vector_env.roster
    found = f"the logs have the agents {list(agents[:9])}, and the environment has {roster.agents[:9]}"
    for known in (list(map(str, range(agent_count))), roster.agents):
        if (slots := pd.Index(known).get_indexer(keys.agent.cat.categories)).min() >= 0:
            keys["slot"] = slots[agent]
            break
    else:
        if len(roster.roles) > 1:
            raise ParleyError(found)
        if has_agent_lists and (len(agents) > agent_count or isinstance(agents[0], int)):
            raise ParleyError(f"{found}; with columns that list agents, number the agents of an episode from 0")
        if len(agents) > agent_count:
            keys["slot"] = keys.slot.groupby(env).rank(method="dense").astype("int64") - 1

    table = pa.Table.from_pandas(keys[KEYS])
    check_rows(table, keys.slot >= agent_count, f"the episode has more than {agent_count} agents: {found}")
    check_rows(table, ~keys.time.between(0, max(MAX_STEPS, len(keys))), "step must increase by 1, and not hold a time")
    if split != "all":
        keys = keys[_find_held_out(episodes)[env] == (split == "held_out")]
    return keys.sort_values(["env", "time", "slot"])


def _find_held_out(episodes: pd.Index) -> np.ndarray:
    """Select by a hash of the id, so that an episode stays in its split when the logs grow."""
    if len(episodes) < 3:
        raise ParleyError("at least 3 episodes are required, so that some can be held out for evaluation")
    hashes = np.array([zlib.crc32(str(episode).encode()) for episode in episodes])
    # A confidence interval requires two episodes, and training one.
    return hashes <= np.clip(int(2**32 * HELD_OUT_SHARE), *np.sort(hashes)[[1, -2]])


def _decode_batch(table: pa.Table, vector_env: VectorEnv, protocol: str) -> Segment:
    spec, agent_count = vector_env.spec, vector_env.env.agents
    env, time, slot = (decode_column(table, key, (), torch.long) for key in ("env", "time", "slot"))
    terminated, truncated = (decode_column(table, name, (), torch.bool) for name in ("terminated", "truncated"))
    truncated &= ~terminated
    sequences, order = (env * agent_count + slot).sort(stable=True)
    distance = torch.full_like(time, -1)  # steps until the same agent's next row
    distance[order[:-1]] = torch.where(sequences.diff() == 0, time[order].diff(), -1)
    is_last = terminated | truncated
    check_rows(table, distance == 0, "duplicate row")
    check_rows(table, ~is_last & (distance > 1), "a gap: the agent's next step is missing; step must increase by 1")
    check_rows(table, ~is_last & (distance < 0), "a gap: the agent's last row is neither terminated nor truncated")
    check_rows(table, truncated & (distance == 1), "the agent is truncated, and has a row at the next step")
    for name in set(AGENT_LISTS) & set(table.column_names):
        listed = decode_ragged(table, name, PADDING_INDEX, torch.long)
        check_rows(table, (listed < PADDING_INDEX) | (listed >= agent_count), f"{name} holds an unknown agent")

    table = table.drop_columns("truncated").append_column("truncated", pa.array(truncated.numpy()))
    if (size := spec.state_size) and "state" not in table.column_names:
        table = table.append_column("state", pa.FixedSizeListArray.from_arrays(np.zeros(len(table) * size), size))
    rows = RowIndex(env, time, slot, agent_count)
    segment = decode_segment(table, rows, spec, protocol)
    if segment.traffic is not None and isinstance(segment.traffic.routing, Groups):
        members = segment.traffic.routing.members
        is_alive = segment.view.alive.gather(2, members.clamp(min=0).flatten(2)).view_as(members)
        invalid = (members != PADDING_INDEX) & ~(is_alive & (members[..., :1] == torch.arange(agent_count)[:, None]))
        check_rows(table, rows.gather(invalid), "a group must start with its own agent, and hold only live ones")
    _check_observations(segment, table, rows, vector_env)
    return segment._replace(action=rows.scatter(_convert_actions(segment, table, rows, vector_env)))


def _is_outside(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    tolerance = BOUND_TOLERANCE if values.dtype.kind == "f" else 0
    low, high = np.nan_to_num(np.array([low, high], float), posinf=1e300, neginf=-1e300)
    return (values < low - tolerance * (1 + abs(low))) | (values > high + tolerance * (1 + abs(high)))


def _check_observations(segment: Segment, table: pa.Table, rows: RowIndex, vector_env: VectorEnv) -> None:
    is_union = len(vector_env.roster.roles) > 1 or any(name.endswith(".index") for name in vector_env.spec.fields)
    for name, space, _ in iterate_leaves(vector_env.env.observation_space, "observation"):
        if isinstance(space, spaces.Text):
            continue
        if isinstance(space, spaces.Box):
            low, high = space.low, space.high
        else:
            counts, low = get_id_ranges(space)
            high = low + counts - 1
        values = segment.view.observation[name].numpy()
        outside = _is_outside(values, low, high)
        has_ids = bool(vector_env.spec.fields[name].classes)
        if is_union and not has_ids:  # the fields of other roles are zeros
            outside &= values != 0
        invalid = torch.from_numpy(outside.reshape(*rows.shape, -1).any(3))
        is_checked = has_ids | ~table["is_own"].to_numpy()  # environments may exceed their bounds
        check_rows(table, rows.gather(invalid).numpy() & is_checked, f"{name} is outside its space, {space}")
        invalid = rows.gather(invalid.roll(-1, 0) & segment.truncated)
        check_rows(table, invalid.numpy() & is_checked, f"final_{name} is outside its space, {space}")


def _convert_actions(segment: Segment, table: pa.Table, rows: RowIndex, vector_env: VectorEnv) -> torch.Tensor:
    """Return `[N, size]`, with choices as indices. Rollouts hold indices, and other logs hold the space's values."""
    spec, space, is_own = vector_env.spec.actions, vector_env.env.action_space, table["is_own"].to_numpy()[:, None]
    leaves = [leaf for _, leaf, _ in iterate_leaves(space, "action") if not is_continuous(leaf)]
    starts = np.array([start for leaf in leaves for start in get_id_ranges(leaf)[1].ravel()])
    choices, numbers = np.split(rows.gather(segment.action).numpy(), [len(starts)], 1)
    choices, branches = choices - starts * ~is_own, np.array(spec.branches, int)
    mask = np.ones((len(table), spec.mask_size), bool)
    if segment.view.mask is not None:  # it may omit the continuous entries
        mask[:, : segment.view.mask.shape[3]] = rows.gather(segment.view.mask).numpy()
    message = f"action is outside its space, {space}"
    check_rows(table, (choices < 0) | (choices >= branches) | (choices % 1 != 0), message)
    check_rows(table, _is_outside(numbers, spec.low, spec.high) & mask[:, branches.sum() :] & ~is_own, message)
    allowed = np.take_along_axis(mask, choices.astype(int) + branches.cumsum() - branches, 1)
    check_rows(table, ~allowed, "action_mask forbids the action")
    if segment.log_prob is not None and not spec.low:
        check_rows(table, rows.gather(segment.log_prob) > 1e-4, "log_prob is positive; expected a logarithm")
    return torch.from_numpy(np.concatenate([choices, numbers], 1)).float()

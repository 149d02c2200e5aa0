"""Turns the numbers in an environment's `info` into metrics of the team and of each role."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pipeline.envs.metric_names import RESERVED_INFO_KEY
from pipeline.envs.roster import MASK, Roster

VIEW_KEYS = (MASK, "position", "neighbours", "neighbors")
MAX_INFO_KEYS = 64  # bounds the metrics of an environment whose keys contain ids
MAX_MAGNITUDE = 1e30  # a float32 sum of larger values could overflow


class InfoMetrics:
    """Holds a table `[E, A + 1]` for each key: the agents' values, then the whole team's. NaN is a missing value."""

    def __init__(self, roster: Roster) -> None:
        self.column_count = len(roster.agents) + 1
        role_indices, role_names = np.array(roster.find_roles(roster.agents)), roster.list_role_names()
        roles = enumerate(role_names) if len(role_names) > 1 else ()
        self.role_columns = {name: np.flatnonzero(role_indices == index) for index, name in roles}
        self.tables: dict[str, np.ndarray] = {}
        self.names: set[str] = set()  # once it has had a value, a metric is always reported
        self.incomplete_names: set[str] = set()

    def clear_tables(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.tables = {name: np.full((num_envs, self.column_count), np.nan) for name in self.tables}

    def write_rows(self, rows: Any, values: Mapping[str, Any], score: str) -> None:
        """Replace `rows` of all tables. `values` is by info key, and `score` is kept even beyond `MAX_INFO_KEYS`."""
        for table in self.tables.values():
            table[rows] = np.nan
        for key, value in values.items():
            name = _convert_key(key)
            if name not in self.tables and (len(self.tables) < MAX_INFO_KEYS or name == score.partition("/")[0]):
                self.tables[name] = np.full((self.num_envs, self.column_count), np.nan)
            if name in self.tables:
                self.tables[name][rows] = value

    def compute_means(self, finished: np.ndarray) -> dict[str, np.ndarray]:
        """Return each episode's mean over its finite values, or 0 without any. Only `finished` `[E]` rows count."""
        means = {}
        for key, table in self.tables.items():
            is_valid = (np.abs(table) < MAX_MAGNITUDE) & finished[:, None]
            values = np.where(is_valid, table, 0)
            roles: dict[str, Any] = {f"{key}/{role}": columns for role, columns in self.role_columns.items()}
            for name, columns in {key: slice(None), **roles}.items():
                if (counts := is_valid[:, columns].sum(1)).any():
                    self.names.add(name)
                if name in self.names:
                    means[name] = values[:, columns].sum(1) / counts.clip(min=1)
            if not is_valid[finished].any(1).all():
                self.incomplete_names.add(key)
        return means


def read_info_values(infos: Mapping[Any, Any], names: list[Any]) -> dict[str, list[float]]:
    """Return a table row for each numeric key. An entry of `infos` that is no agent's belongs to the whole team."""
    rows: dict[str, list[float]] = {}
    team_info = {key: value for key, value in infos.items() if key not in names}
    for column, info in enumerate([*map(infos.get, names), team_info]):
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if not isinstance(key, str) or key in VIEW_KEYS:
                continue
            numbers = _list_numbers(value)
            if len(numbers) == 1:
                rows.setdefault(key, [math.nan] * (len(names) + 1))[column] = numbers[0]
            elif info is team_info and len(numbers) == len(names):
                rows[key] = [*numbers, math.nan]
    return rows


def _list_numbers(value: Any) -> list[float]:
    with suppress(Exception):  # an info may hold any object
        if (array := np.asarray(value)).dtype.kind in "biuf" and (array.ndim <= 1 or array.size == 1):
            return array.astype(float).ravel().tolist()
    return []


def _convert_key(key: str) -> str:
    """`/` separates a metric from its role."""
    name = re.sub(r"[^\w.-]", "_", key)
    return f"info_{name}" if not name or RESERVED_INFO_KEY.fullmatch(name) else name

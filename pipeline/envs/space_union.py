"""Lets agents of different roles share one network, by giving all of them the union of their spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from pipeline.envs.contract import View
from pipeline.envs.roster import MASK, Roster
from pipeline.envs.spaces import describe_actions
from pipeline.envs.values import scatter_values, stack_values, unstack_values
from pipeline.errors import ParleyError
from pipeline.trees import find_rows, scatter_rows, select_rows, tree_map


class SpaceUnion:
    """An agent observes its role, its own observation, and zeros for other roles'. Their actions are masked."""

    def __init__(self, roster: Roster, names: Sequence[Any]) -> None:
        """`names` are the environment's identifiers of the agents, in the order of their slots."""
        self.names, self.slots = list(names), {name: slot for slot, name in enumerate(names)}
        self.role = torch.tensor(roster.find_roles(names), dtype=torch.long)
        self.observation_spaces, observation_indices = _deduplicate([role.observation_space for role in roster.roles])
        self.action_spaces, action_indices = _deduplicate([role.action_space for role in roster.roles])
        self.observation_indices, self.action_indices = observation_indices[self.role], action_indices[self.role]

        self.observation_space: Space = self.observation_spaces[0]
        if len(roster.roles) > 1:
            parts = {str(index): space for index, space in enumerate(self.observation_spaces)}
            self.observation_space = spaces.Dict(parts | {"role": spaces.Discrete(len(roster.roles))})
        self.action_space = spaces.Tuple(self.action_spaces) if len(self.action_spaces) > 1 else self.action_spaces[0]

        # `role_mask` `[A, mask_size]` allows one choice in other roles' branches, and none of their continuous entries.
        specs = [describe_actions(space) for space in self.action_spaces]
        owners = [index for index, spec in enumerate(specs) for _ in range(sum(spec.branches))]
        self.choice_columns = [np.flatnonzero(np.array(owners) == index) for index in range(len(specs))]
        is_first = [choice == 0 for spec in specs for branch in spec.branches for choice in range(branch)]
        owners += [index for index, spec in enumerate(specs) for _ in spec.low]
        is_first += [False] * (len(owners) - len(is_first))
        self.role_mask = (torch.tensor(owners) == self.action_indices[:, None]) | torch.tensor(is_first)

    def join_observations(self, parts: list[tuple[Tensor, Any]], num_envs: int) -> Any:
        """Return observations `[E, A, ...]`, from the ascending rows and stacked values of each distinct space."""
        joined: Any = {"role": self.role.repeat(num_envs)}
        for index, (rows, values) in enumerate(parts):
            joined[str(index)] = scatter_values(self.observation_spaces[index], values, rows, len(joined["role"]))
        joined = joined["0"] if self.observation_space is self.observation_spaces[0] else joined
        return tree_map(lambda flat: flat.view(num_envs, len(self.names), *flat.shape[1:]), joined)

    def create_view(self, observations: Sequence[Mapping[Any, Any]], infos: Sequence[Mapping[Any, Any]]) -> View:
        """Both arguments hold a mapping by agent for each copy. The agents with an observation are `alive`."""
        shape, parts = (len(observations), len(self.names)), []
        values, agent_infos = {}, {}  # by row of `[E · A]`
        for index, (by_agent, info) in enumerate(zip(observations, infos, strict=True)):
            for name, slot in self.slots.items() if by_agent else ():
                if name in by_agent:
                    values[index * shape[1] + slot] = by_agent[name]
                    if isinstance(agent_info := info.get(name), Mapping) and agent_info:
                        agent_infos[index * shape[1] + slot] = agent_info
        rows = torch.from_numpy(np.fromiter(values, np.int64))
        for index, space in enumerate(self.observation_spaces):
            selected = rows[self.observation_indices[rows % shape[1]] == index]
            parts.append((selected, stack_values(space, [values[row] for row in selected.tolist()])))
        alive = scatter_rows(torch.ones_like(rows, dtype=torch.bool), rows, shape)
        view = View(self.join_observations(parts, shape[0]), alive, self.role_mask.repeat(shape[0], 1, 1))
        self._apply_masks(view.mask, [*values.items(), *agent_infos.items()])
        return self._add_topology(view, agent_infos) if shape[1] > 1 else view

    def select_actions(self, actions: Any, space_index: int) -> Any:
        return actions[space_index] if len(self.action_spaces) > 1 else actions

    def split_actions(self, actions: Any, alive: Tensor) -> list[dict[Any, Any]]:
        """Return each copy's actions by agent, as elements of that agent's own space."""
        result: list[dict[Any, Any]] = [{} for _ in range(len(alive))]
        for index, space in enumerate(self.action_spaces):
            rows = find_rows(alive & (self.action_indices == index))
            selected = select_rows(tree_map(Tensor.cpu, self.select_actions(actions, index)), rows, 2)
            for row, action in zip(rows.tolist(), unstack_values(space, selected), strict=True):
                result[row // len(self.names)][self.names[row % len(self.names)]] = action
        return result

    def _apply_masks(self, mask: Any, sources: list[tuple[int, Any]]) -> None:
        flat, space_indices = mask.flatten(0, 1).numpy(), self.action_indices.tolist()
        for row, source in sources:
            if isinstance(source, dict) and source.get(MASK) is not None:
                name, allowed = self.names[row % len(self.names)], _flatten_mask(source[MASK])
                columns = self.choice_columns[space_indices[self.slots[name]]]
                if len(allowed) != len(columns):
                    raise ParleyError(f"the {MASK} of {name} has {len(allowed)} entries, not {len(columns)}")
                flat[row, columns] &= allowed != 0

    def _add_topology(self, view: View, infos: dict[int, Any]) -> View:
        shape = view.alive.shape
        if positions := {row: info["position"] for row, info in infos.items() if "position" in info}:
            values = torch.from_numpy(np.array(list(positions.values()), np.float32).reshape(len(positions), -1))
            view = view._replace(positions=scatter_rows(values, torch.tensor(list(positions)), shape))
        lists = {row: info.get("neighbours", info.get("neighbors")) for row, info in infos.items()}
        if lists := {row: names for row, names in lists.items() if names is not None}:
            table = np.full((shape.numel(), shape[1]), -1)
            for row, names in lists.items():
                slots = [self.slots[name] for name in dict.fromkeys(names) if name in self.slots]
                table[row, : len(slots)] = slots
            view = view._replace(neighbours=torch.from_numpy(table).view(*shape, -1))
        return view


def _deduplicate(declared: list[Any]) -> tuple[list[Space], Tensor]:
    """Return the distinct spaces, and the index of each of `declared` among them."""
    distinct = [space for index, space in enumerate(declared) if space not in declared[:index]]
    return [space.build() for space in distinct], torch.tensor([distinct.index(space) for space in declared])


def _flatten_mask(mask: Any) -> np.ndarray:
    """Gymnasium nests the masks of branches in tuples and dicts."""
    if isinstance(mask, dict):
        mask = [mask[key] for key in sorted(mask)]
    if isinstance(mask, (tuple, list)):
        return np.concatenate([_flatten_mask(part) for part in mask if part is not None])
    return np.ravel(mask)

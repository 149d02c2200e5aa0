"""Adapts a VMAS environment, which is already batched and steps on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.envs.adapters.base import RENDER_MODE, Adapter, draw_seeds
from pipeline.envs.contract import Outcome, Scene, View
from pipeline.errors import ParleyError
from pipeline.trees import concatenate_trees, find_rows, tree_map


class VmasEnv(Adapter):
    """A world's `num_envs` is fixed at construction. If the factory fixes it too, several worlds are concatenated."""

    def __init__(self, first: Any, create: Callable[..., Any], use_state: bool) -> None:
        self.first, self.create, self.max_steps = first, create, first.max_steps
        observations, actions = (space.spaces for space in (first.observation_space, first.action_space))
        keys = {agent.name: agent.name if first.dict_spaces else index for index, agent in enumerate(first.agents)}
        self.set_spaces({name: (observations[key], actions[key]) for name, key in keys.items()})
        self.world_cache: dict[tuple[int, torch.device], list[Any]] = {}

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.num_envs, self.generator, self.device = copies, generator, generator.device
        self.worlds = self.world_cache.setdefault((copies, self.device), [])
        while sum(world.num_envs for world in self.worlds) < copies:
            self.first.seed(len(self.worlds))  # all worlds share one generator, from which constructors draw too
            world = self.create(num_envs=copies, device=self.device)
            # `VectorEnv` applies the step limit, so that `done` only reports the scenario's terminations.
            world.max_steps, world.dict_spaces, world.terminated_truncated = None, False, False
            self.worlds.append(world)
        self.alive = torch.ones(copies, self.agents, dtype=torch.bool, device=self.device)
        self.info_metrics.clear_tables(copies)
        seeds = draw_seeds(generator, len(self.worlds))
        return self._create_view([world.reset(seed=seed) for world, seed in zip(self.worlds, seeds, strict=True)])

    def reset_envs(self, mask: Tensor) -> View:
        indices, world_size = find_rows(mask).tolist(), self.worlds[0].num_envs
        for index, seed in zip(indices, draw_seeds(self.generator, len(indices)), strict=True):
            self.first.seed(seed)
            self.worlds[index // world_size].reset_at(index % world_size, return_observations=False)
        return self._create_view([world.get_from_scenario(True, False, False, False)[0] for world in self.worlds])

    def step(self, actions: Any) -> Outcome:
        indices = self.union.action_indices.tolist()
        agent_actions = [self.union.select_actions(actions, index)[:, slot] for slot, index in enumerate(indices)]
        results, self.infos = [], []
        for index, world in enumerate(self.worlds):
            rows = (torch.arange(world.num_envs, device=self.device) + index * world.num_envs) % self.num_envs
            observations, rewards, done, infos = world.step([action[rows].to(world.device) for action in agent_actions])
            self.infos.append(infos)
            if shapes := [tuple(value.shape) for value in (*rewards, done) if value.numel() != world.num_envs]:
                raise ParleyError(f"env.id: a reward or done has the shape {shapes[0]}, not ({world.num_envs},)")
            results.append((observations, torch.stack([reward.flatten() for reward in rewards], 1), done.flatten()))
        reward, done = self._concatenate([result[1:] for result in results])
        view = self._create_view([result[0] for result in results])
        return Outcome(view, reward, done[:, None].expand_as(self.alive), done)

    def figures(self) -> dict[str, Tensor]:
        """Read the infos of the last step, in which a metric is a tensor with one number for each copy."""
        size, tables = self.worlds[0].num_envs, {}
        for index, infos in enumerate(self.infos):
            for slot, info in enumerate(infos):
                for key, values in info.items() if isinstance(info, dict) else ():
                    if isinstance(key, str) and isinstance(values, Tensor) and values.shape in ((size,), (size, 1)):
                        if key not in tables:
                            tables[key] = np.full((len(self.worlds), size, self.agents + 1), np.nan)
                        tables[key][index, :, slot] = values.detach().flatten().double().cpu()
        rows = {key: table.reshape(-1, self.agents + 1)[: self.num_envs] for key, table in tables.items()}
        self.info_metrics.write_rows(slice(None), rows, self.score)
        return self.compute_info_metrics(np.ones(self.num_envs, bool))

    def scene(self) -> Scene:
        world = self.worlds[0].world
        goals = torch.stack([landmark.state.pos[0] for landmark in world.landmarks]) if world.landmarks else None
        extent = 1.3 * max(1.0, *(float(entity.state.pos[0].abs().max()) for entity in world.entities))
        return Scene(-extent, extent, extent / 30, goals=goals)

    def _render_first_copy(self) -> Any:
        return self.worlds[0].render(mode=RENDER_MODE)

    def _create_view(self, observations: list[Any]) -> View:
        """`observations` is indexed by world, then by agent."""
        by_agent, union, parts = self._concatenate(list(map(tuple, observations))), self.union, []
        for index in range(len(union.observation_spaces)):
            matches = union.observation_indices == index
            selected = [by_agent[slot] for slot in find_rows(matches)]
            stacked = tree_map(lambda *tensors: torch.stack(tensors, 1).flatten(0, 1), *selected)
            parts.append((find_rows(matches.expand(self.num_envs, -1)), stacked))
        observation = tree_map(lambda field: field.to(self.device), union.join_observations(parts, self.num_envs))
        mask = union.role_mask.to(self.device).expand(self.num_envs, -1, -1) if len(union.action_spaces) > 1 else None
        positions = [torch.stack([agent.state.pos for agent in world.agents], 1) for world in self.worlds]
        return View(observation, self.alive, mask, positions=self._concatenate(positions))

    def _concatenate(self, trees: list[Any]) -> Any:
        return tree_map(lambda tensor: tensor[: self.num_envs].to(self.device), concatenate_trees(trees))

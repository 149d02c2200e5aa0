"""Predators search a grid for a stationary prey (IC3Net: Singh et al., 2019)."""

from typing import Annotated

import torch
from gymnasium.spaces import Box, Discrete
from pydantic import Field, validate_call
from torch import Tensor

from pipeline.envs.contract import Env, Outcome, Scene, View
from pipeline.params import Agents, Count, Steps
from pipeline.runtime import constant, uniform

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (0, 0))  # up, right, down, left, stay
STEP_COST = 0.05


class PredatorPrey(Env):
    """An agent observes its one-hot row and column, then the prey on each cell within `vision`, then the predators."""

    action_space = Discrete(len(MOVES))
    score, lower_is_better = "steps", True
    fixed_shapes = True

    @validate_call
    def __init__(
        self,
        size: Annotated[int, Field(ge=2, le=256)] = 10,
        agents: Agents = 5,
        vision: Count = 1,
        max_steps: Steps = 40,
    ) -> None:
        if agents >= size**2:
            raise ValueError(f"{agents} agents and the prey need more than {size**2} cells")
        self.size, self.agents, self.vision, self.max_steps = size, agents, min(vision, size - 1), max_steps
        self.window = 2 * self.vision + 1
        self.observation_size = 2 * size + 2 * self.window**2
        self.observation_space = Box(0, agents, (self.observation_size,))
        self.most_copies = 2**25 // size**2  # each copy draws a random number for every cell

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.generator, device = generator, generator.device
        self.alive = torch.ones(copies, self.agents, dtype=torch.bool, device=device)
        center = 2 * self.size + self.window**2 // 2
        self.centers = constant((center, *[center + self.window**2] * self.agents), device)
        self.prey, self.positions = self._sample_cells()
        return self._create_view()

    def reset_envs(self, mask: Tensor) -> View:
        prey, positions = self._sample_cells()
        self.prey = torch.where(mask[:, None, None], prey, self.prey)
        self.positions = torch.where(mask[:, None, None], positions, self.positions)
        return self._create_view()

    def step(self, actions: Tensor) -> Outcome:
        moves = constant(MOVES, actions.device)[actions.masked_fill(self.arrived, len(MOVES) - 1)]
        self.positions = (self.positions + moves).clamp(0, self.size - 1)
        view = self._create_view()
        done = self.arrived.all(1)
        return Outcome(view, -STEP_COST * ~self.arrived, done[:, None].expand_as(self.arrived), done)

    def figures(self) -> dict[str, Tensor]:
        return {"success": self.arrived.all(1)}

    def scene(self) -> Scene:
        side = torch.arange(self.size)
        return Scene(-0.5, self.size - 0.5, 0.3, torch.cartesian_prod(side, side), self.prey[0].float())

    def _sample_cells(self) -> tuple[Tensor, Tensor]:
        """Return distinct cells for the prey `[E, 1, 2]` and the predators `[E, A, 2]`."""
        indices = uniform(self.generator, len(self.alive), self.size**2).topk(self.agents + 1).indices
        cells = torch.stack([indices // self.size, indices % self.size], 2)
        return cells[:, :1], cells[:, 1:]

    def _create_view(self) -> View:
        cells = torch.cat([self.prey, self.positions], 1)
        rows, columns = (axis[:, None] - axis[:, 1:, None] for axis in cells.unbind(2))  # [E, A, 1 + A]
        distance = torch.maximum(rows.abs(), columns.abs())
        self.arrived, visible = distance[..., 0] == 0, distance <= self.vision
        observation = torch.zeros(*self.alive.shape, self.observation_size, device=cells.device)
        observation.scatter_add_(2, (rows * self.window + columns + self.centers) * visible, visible.float())
        observation.scatter_(2, self.positions + constant((0, self.size), cells.device), 1.0)
        return View(observation, self.alive, positions=self.positions)

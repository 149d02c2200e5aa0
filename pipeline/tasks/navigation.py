"""Cooperative navigation among many agents with local observations (ATOC: Jiang and Lu, 2018)."""

from typing import Annotated, Literal

import torch
from gymnasium.spaces import Box
from pydantic import Field, validate_call
from torch import Tensor

from pipeline.envs.contract import View
from pipeline.params import MAX_AGENTS, Steps, Weight
from pipeline.tasks.particles import OCCUPANCY_RADIUS, Particles

VISIBLE_AGENTS, VISIBLE_LANDMARKS = 3, 4
DISTANCE_COST = 0.3


class Navigation(Particles):
    """An agent observes its velocity, its nearest agents' offsets and relative velocities, and landmark offsets."""

    extent, radius = 2.0, 0.05
    observation_space = Box(-torch.inf, torch.inf, (2 + 4 * VISIBLE_AGENTS + 2 * VISIBLE_LANDMARKS,))
    action_space = Box(-1, 1, (2,))
    score = "occupied"

    @validate_call
    def __init__(
        self,
        agents: Annotated[int, Field(ge=VISIBLE_LANDMARKS, le=MAX_AGENTS)] = 50,
        max_steps: Steps = 100,
        reward: Literal["alone", "paper"] = "alone",
        collision_cost: Weight = 10.0,
    ) -> None:
        """`reward` selects the training reward; the metric `return` is always the paper's.

        The paper's reward is also paid on a shared landmark, so agents stay there. `alone` pays for each landmark
        that no other agent occupies, and subtracts `collision_cost`.
        """
        self.agents, self.max_steps, self.reward_kind, self.collision_cost = agents, max_steps, reward, collision_cost

    def start_episodes(self, positions: Tensor, landmarks: Tensor) -> View:
        self.paper_return = positions.new_zeros(len(positions))
        return super().start_episodes(positions, landmarks)

    def reset_envs(self, mask: Tensor) -> View:
        self.paper_return = self.paper_return * ~mask
        return super().reset_envs(mask)

    def compute_force(self, actions: Tensor) -> Tensor:
        return actions

    def compute_reward(self) -> Tensor:
        collided = (self.contact_count > 0).float()
        paper_reward = -self.to_landmarks.amin(2) - collided
        self.paper_return = self.paper_return + paper_reward.mean(1)
        if self.reward_kind == "paper":
            return paper_reward
        occupies = (self.to_landmarks < OCCUPANCY_RADIUS).float()
        is_taken = (occupies.sum(1, keepdim=True) - occupies).clamp(max=1)  # by another agent
        to_free = (self.to_landmarks + self.extent * is_taken).amin(2).clamp(max=self.extent)
        return (occupies * (1 - is_taken)).sum(2) - DISTANCE_COST * to_free - self.collision_cost * collided

    def figures(self) -> dict[str, Tensor]:
        return super().figures() | {"return": self.paper_return}

    def create_view(self) -> View:
        neighbours = self.to_agents.topk(VISIBLE_AGENTS, largest=False).indices
        landmarks = self.to_landmarks.topk(VISIBLE_LANDMARKS, largest=False).indices
        parts = [
            self.velocities,
            _gather_relative(self.positions, neighbours, self.positions),
            _gather_relative(self.velocities, neighbours, self.velocities),
            _gather_relative(self.landmarks, landmarks, self.positions),
        ]
        return View(torch.cat(parts, 2), self.alive, positions=self.positions, neighbours=neighbours)


def _gather_relative(values: Tensor, indices: Tensor, origins: Tensor) -> Tensor:
    """`[E, A, 2n]`: `values` `[E, B, 2]` at `indices` `[E, A, n]`, minus `origins` `[E, A, 2]`."""
    gathered = values.gather(1, indices.flatten(1)[..., None].expand(-1, -1, 2)).view(*indices.shape, 2)
    return (gathered - origins[:, :, None]).flatten(2)

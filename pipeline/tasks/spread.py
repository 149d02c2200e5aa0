"""The `simple_spread` of the `mpe2` package, for any number of agents."""

import torch
from gymnasium.spaces import Box, Discrete
from pydantic import validate_call
from torch import Tensor
from torch.nn.functional import one_hot

from pipeline.envs.contract import View
from pipeline.params import Agents, Share, Steps
from pipeline.tasks.particles import Particles


class Spread(Particles):
    """An agent observes its velocity and position, the offsets of the landmarks and agents, and mpe2's speech slots."""

    extent, radius = 1.0, 0.15

    @validate_call
    def __init__(
        self,
        agents: Agents = 3,
        max_steps: Steps = 25,
        continuous: bool = False,
        local_ratio: Share = 0.5,
        speech_slots: bool = True,
    ) -> None:
        """Without `speech_slots`, which only ever hold zeros, an observation is as wide as VMAS's."""
        self.agents, self.max_steps, self.continuous, self.local_ratio = agents, max_steps, continuous, local_ratio
        self.slots = 2 * (agents - 1) * speech_slots
        self.observation_space = Box(-torch.inf, torch.inf, (4 * agents + 2 + self.slots,))
        self.action_space = Box(0, 1, (5,)) if continuous else Discrete(5)

    def compute_force(self, actions: Tensor) -> Tensor:
        strengths = actions if self.continuous else one_hot(actions, 5).float()  # none, −x, +x, −y, +y
        return strengths[..., 2::2] - strengths[..., 1::2]

    def compute_reward(self) -> Tensor:
        uncovered = self.to_landmarks.amin(1).sum(1, keepdim=True)
        return -(1 - self.local_ratio) * uncovered - self.local_ratio * self.contact_count

    def start_episodes(self, positions: Tensor, landmarks: Tensor) -> View:
        order = torch.arange(self.agents, device=positions.device)
        others = self.agents + order[:-1] + (order[:-1] >= order[:, None])
        self.point_indices = torch.cat(
            [order.expand(self.agents, -1), others], 1
        ).flatten()  # landmarks, then other agents
        return super().start_episodes(positions, landmarks)

    def create_view(self) -> View:
        # As complex numbers, the points lie in rows that are long enough to be subtracted quickly.
        landmarks, own = torch.view_as_complex(self.landmarks), torch.view_as_complex(self.positions)
        points = (
            torch.cat([landmarks, own], 1)
            .gather(1, self.point_indices.expand(len(own), -1))
            .unflatten(1, (self.agents, -1))
        )
        offsets = torch.view_as_real(points - own[..., None]).flatten(2)
        slots = offsets.new_zeros(*own.shape, self.slots)
        return View(
            torch.cat([self.velocities, self.positions, offsets, slots], 2), self.alive, positions=self.positions
        )

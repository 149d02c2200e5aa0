"""The particle world's physics (Mordatch and Abbeel, 2018), in which N agents cover N landmarks."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pipeline.envs.contract import Env, Outcome, Scene, View
from pipeline.runtime import uniform

DT, DAMPING, THRUST = 0.1, 0.25, 5.0
CONTACT_FORCE, CONTACT_MARGIN = 100.0, 1e-3
OCCUPANCY_RADIUS = 0.1


def compute_distances(origins: Tensor, targets: Tensor) -> Tensor:
    """`[E, A, B]`, from `[E, A, 2]` and `[E, B, 2]`."""
    return torch.hypot(*(origins[:, :, None, axis] - targets[:, None, :, axis] for axis in range(2)))


class Particles(Env):
    extent: float
    """Everything starts within this distance of the origin along each axis."""
    radius: float
    positions: Tensor
    velocities: Tensor
    landmarks: Tensor
    collisions: Tensor
    fixed_shapes = True

    @abstractmethod
    def compute_force(self, actions: Tensor) -> Tensor:
        """`[E, A, 2]`, at most 1 along each axis."""

    @abstractmethod
    def compute_reward(self) -> Tensor: ...

    @abstractmethod
    def create_view(self) -> View: ...

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.generator = generator
        return self.start_episodes(*self._sample_positions(copies))

    def reset_envs(self, mask: Tensor) -> View:
        (positions, landmarks), rows = self._sample_positions(len(mask)), mask[:, None, None]
        self.positions = torch.where(rows, positions, self.positions)
        self.landmarks = torch.where(rows, landmarks, self.landmarks)
        self.velocities, self.collisions = self.velocities * ~rows, self.collisions * ~mask
        self._update_distances()
        return self.create_view()

    def start_episodes(self, positions: Tensor, landmarks: Tensor) -> View:
        """Start all episodes from `positions` and `landmarks`, `[E, A, 2]` each."""
        self.positions, self.landmarks, self.velocities = positions, landmarks, torch.zeros_like(positions)
        self.alive = torch.ones_like(positions[..., 0], dtype=torch.bool)
        self.collisions = positions.new_zeros(len(positions))
        self._update_distances()
        return self.create_view()

    def step(self, actions: Tensor) -> Outcome:
        depth = softplus(2 * self.radius - self.to_agents, beta=1 / CONTACT_MARGIN)
        weights = CONTACT_FORCE * depth / self.to_agents.clamp(min=1e-9)
        contact = weights.sum(2, keepdim=True) * self.positions - weights @ self.positions
        self.positions = self.positions + self.velocities * DT
        self.velocities = self.velocities * (1 - DAMPING) + (THRUST * self.compute_force(actions) + contact) * DT
        self._update_distances()
        self.collisions = self.collisions + self.contact_count.sum(1) / 2
        return Outcome(self.create_view(), self.compute_reward(), ~self.alive, ~self.alive[:, 0])

    def figures(self) -> dict[str, Tensor]:
        """A collision is a pair of agents that overlap, counted at every step at which they do."""
        occupied = self.to_landmarks.amin(1) < OCCUPANCY_RADIUS
        return {"occupied": occupied.float().mean(1), "collisions": self.collisions}

    def scene(self) -> Scene:
        return Scene(-1.2 * self.extent, 1.2 * self.extent, self.radius, goals=self.landmarks[0])

    def _sample_positions(self, copies: int) -> Tensor:
        return (2 * uniform(self.generator, 2, copies, self.agents, 2) - 1) * self.extent

    def _update_distances(self) -> None:
        self.to_landmarks = compute_distances(self.positions, self.landmarks)
        self.to_agents = compute_distances(self.positions, self.positions)
        self.to_agents.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        self.contact_count = (self.to_agents < 2 * self.radius).sum(2)

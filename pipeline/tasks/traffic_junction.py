"""Blind cars cross junctions without colliding (CommNet: Sukhbaatar et al., 2016, as set up in IC3Net)."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from gymnasium.spaces import Box, Discrete
from pydantic import validate_call
from torch import Tensor

from pipeline.envs.contract import Env, Outcome, Scene, View
from pipeline.params import Share
from pipeline.runtime import constant, uniform

GAS = 0  # the other action brakes
AGE_COST, CRASH_COST = 0.01, 10.0

Cell = tuple[int, int]


class Level(NamedTuple):
    size: int
    slots: int
    steps: int
    arrival_rate: float
    roads: list[int]
    """The two-way roads on both axes: the lane at this index runs south or west, and the next north or east."""
    entries: list[Cell]


LEVELS = {
    "easy": Level(7, 5, 20, 0.3, [], [(0, 3), (3, 0)]),
    "medium": Level(14, 10, 40, 0.2, [6], [(0, 6), (13, 7), (7, 0), (6, 13)]),
    "hard": Level(18, 20, 80, 0.05, [4, 12], [(0, 4), (0, 12), (5, 0), (13, 0), (17, 5), (17, 13), (4, 17), (12, 17)]),
}


def list_routes(level: Level, entry: Cell) -> list[list[Cell]]:
    """A car may turn at each of the first two junctions that it meets."""

    def extend_route(cell: Cell, heading: Cell, choices: int) -> Iterator[list[Cell]]:
        axis, sign = (0, heading[0]) if heading[0] else (1, heading[1])
        last = level.size - 1 if sign > 0 else 0
        ahead = [(cell[0] + n * heading[0], cell[1] + n * heading[1]) for n in range(abs(last - cell[axis]) + 1)]
        crossings = [road for road in level.roads[::sign] if (road + 0.5 - cell[axis]) * sign > 1]
        yield ahead
        for passed, road in enumerate(crossings[:choices]):
            turns = [(0, -1), (0, 1)] if axis == 0 else [(1, 0), (-1, 0)]
            for lane, turn in zip((road, road + 1), turns, strict=True):
                corner = abs(lane - cell[axis])
                yield from (ahead[:corner] + rest for rest in extend_route(ahead[corner], turn, choices - passed - 1))

    inward = {0: 1, level.size - 1: -1}
    return list(extend_route(entry, (inward.get(entry[0], 0), inward.get(entry[1], 0)), 2))


class TrafficJunction(Env):
    """A car observes its one-hot route, row and column, its last action, and the other cars on its cell."""

    action_space = Discrete(2)
    score = "success"
    fixed_shapes = True

    @validate_call
    def __init__(self, level: Literal["easy", "medium", "hard"] = "easy", arrival_rate: Share | None = None) -> None:
        """`arrival_rate` defaults to the level's own, at which results are published."""
        self.level = LEVELS[level]
        self.arrival_rate = self.level.arrival_rate if arrival_rate is None else arrival_rate
        self.agents, self.max_steps = self.level.slots, self.level.steps
        self.routes = [route for entry in self.level.entries for route in list_routes(self.level, entry)]
        self.observation_size = len(self.routes) + 2 * self.level.size + 2
        self.observation_space = Box(0, self.agents, (self.observation_size,))

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.generator, device = generator, generator.device
        max_length = max(map(len, self.routes))
        self.cells = constant(tuple(tuple((route * max_length)[:max_length]) for route in self.routes), device)
        self.lengths = constant(tuple(map(len, self.routes)), device)
        self.route, self.progress, self.age = (self.cells.new_zeros(copies, self.agents) for _ in range(3))
        self.alive = self.route.bool()
        self.totals = torch.zeros(copies, 3, device=device)  # cost, collisions, cars through
        self.empty_view = self._create_view(last_action=self.age)._replace(alive=self.route.bool())
        return self.empty_view

    def reset_envs(self, mask: Tensor) -> View:
        kept = ~mask[:, None]
        self.alive, self.totals = self.alive & kept, self.totals * kept
        return self.empty_view

    def step(self, actions: Tensor) -> Outcome:
        progress = self.progress + (actions == GAS)
        exited = self.alive & (progress >= self.lengths.take(self.route))
        driving = self.alive & ~exited
        arrived, route = self._sample_arrivals(free=~driving)
        self.alive, self.route = driving | arrived, torch.where(arrived, route, self.route)
        self.progress, self.age = progress * driving, (self.age + 1) * driving

        view = self._create_view(last_action=actions * driving)
        crashed = view.observation[..., -1] > 0
        cost = AGE_COST * self.age + CRASH_COST * crashed
        self.totals = self.totals + torch.stack([cost, crashed, exited], 1).sum(2)
        # A car that arrives on an occupied cell has not acted yet, so its cost counts only in the metrics.
        return Outcome(view, -cost * driving, exited, torch.zeros_like(exited[:, 0]))

    def figures(self) -> dict[str, Tensor]:
        cost, collisions, cars_through = self.totals.unbind(1)
        return {"return": -cost / self.agents, "success": collisions == 0, "cars_through": cars_through}

    def scene(self) -> Scene:
        return Scene(-0.5, self.level.size - 0.5, 0.3, self.cells.flatten(0, 1).unique(dim=0))

    def _sample_arrivals(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slots that receive a car, and the routes. The n-th arrival fills the n-th shuffled free slot."""
        entry_count = len(self.level.entries)
        arrival_counts = (uniform(self.generator, len(free), entry_count) < self.arrival_rate).cumsum(1)
        priority, route_noise = uniform(self.generator, 2, *free.shape)
        order = priority.argsort(1)
        rank = torch.empty_like(order).scatter_(1, order, free.gather(1, order).cumsum(1))  # from 1
        entry, routes_per_entry = torch.searchsorted(arrival_counts, rank), len(self.routes) // entry_count
        return free & (entry < entry_count), entry * routes_per_entry + (route_noise * routes_per_entry).long()

    def _create_view(self, last_action: Tensor) -> View:
        size, route_count = self.level.size, len(self.routes)
        cells = self.cells[self.route, self.progress]
        cell_index, alive = cells[..., 0] * size + cells[..., 1], self.alive.float()
        car_counts = alive.new_zeros(len(alive), size**2).scatter_add_(1, cell_index, alive)
        ones = torch.cat([self.route[..., None], cells + constant((route_count, route_count + size), cells.device)], 2)
        observation = alive.new_zeros(*alive.shape, self.observation_size).scatter_(2, ones, 1.0)
        observation[..., -2], observation[..., -1] = last_action, (car_counts.gather(1, cell_index) - 1) * alive
        return View(observation, self.alive, positions=cells)

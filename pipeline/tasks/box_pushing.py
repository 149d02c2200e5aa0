"""One agent pushes boxes onto targets: a small Sokoban, with the rewards of I2A (Weber et al., 2017)."""

from types import MappingProxyType
from typing import Annotated

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pydantic import Field, validate_call
from torch import Tensor

from pipeline.envs.contract import Env, Outcome, View
from pipeline.params import Count, Steps
from pipeline.runtime import constant, uniform

STEP_COST, SOLVED_REWARD = 0.1, 10.0
LEVELS_PER_COPY, CANDIDATES_PER_LEVEL, MIN_LEVELS = 8, 8, 256
PULL_BONUS = 0.5  # added to uniform noise in the choice of a reverse move
LAYER_COLORS = ((215, 215, 215), (0, 90, 150), (70, 110, 0), (200, 120, 40))  # subtracted from white
CELL_PIXELS = 32


class BoxPushing(Env):
    """The observation `[size, size, 4]` has one binary layer each for walls, targets, boxes and the agent.

    A box cannot be pulled, so a push can make a level unsolvable. Every level has a solution of at most
    4 · `size` steps. Cells are flat indices into the board, which includes a border of walls.
    """

    agents = 1
    action_space = Discrete(4)  # up, right, down, left
    fields = MappingProxyType({"observation": "grid"})
    score = "success"
    fixed_shapes = True

    @validate_call
    def __init__(
        self,
        size: Annotated[int, Field(ge=4, le=16)] = 5,
        boxes: Annotated[int, Field(ge=1)] = 1,
        walls: Count = 3,
        max_steps: Steps = 25,
    ) -> None:
        if boxes + walls > size**2 // 3:
            raise ValueError(f"boxes + walls must be at most {size**2 // 3} for size {size}; got {boxes + walls}")
        self.size, self.box_count, self.wall_count, self.max_steps = size, boxes, walls, max_steps
        self.side = size + 2
        self.offsets = (-self.side, 1, self.side, -1)
        self.observation_space = Box(0, 1, (size, size, 4), np.uint8)
        self.most_copies = 2**18 // self.side**2  # bounds the memory of the candidate levels

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.generator = generator
        self.alive = torch.ones(copies, 1, dtype=torch.bool, device=generator.device)
        self.levels = self._generate_levels(max(LEVELS_PER_COPY * copies, MIN_LEVELS))
        self.board = self._sample_boards()
        return self._create_view()

    def reset_envs(self, mask: Tensor) -> View:
        self.board = torch.where(mask[:, None, None], self._sample_boards(), self.board)
        return self._create_view()

    def step(self, actions: Tensor) -> Outcome:
        walls, targets, boxes, agent = self.board.unbind(2)
        cell, offset = agent.byte().argmax(1, keepdim=True), constant(self.offsets, actions.device)[actions]
        ahead, beyond = cell + offset, (cell + 2 * offset).clamp(0, self.side**2 - 1)
        pushes = boxes.gather(1, ahead) & ~(walls | boxes).gather(1, beyond)
        cell = torch.where(pushes | ~(walls | boxes).gather(1, ahead), ahead, cell)
        moved_boxes = boxes ^ (pushes & (self._encode_cells(ahead) | self._encode_cells(beyond)))
        self.board = torch.stack([walls, targets, moved_boxes, self._encode_cells(cell)], 2)
        done = self.figures()["success"]
        reward = (moved_boxes & targets).sum(1) - (boxes & targets).sum(1) + SOLVED_REWARD * done - STEP_COST
        return Outcome(self._create_view(), reward[:, None], done[:, None], done)

    def figures(self) -> dict[str, Tensor]:
        return {"success": (self.board[..., 1] == self.board[..., 2]).all(1)}

    def render_frame(self) -> np.ndarray:
        layers = self.board[0].view(self.side, self.side, 4).cpu().numpy()
        colors = (255 - layers @ np.array(LAYER_COLORS)).clip(0).astype(np.uint8)
        return colors.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)

    def _generate_levels(self, level_count: int) -> Tensor:
        """Play random moves backwards from solved boards, and return those with the most boxes off their targets."""
        count, device = CANDIDATES_PER_LEVEL * level_count, self.generator.device
        indices = uniform(self.generator, count, self.size**2).topk(self.wall_count + self.box_count + 1).indices
        cells = (indices // self.size + 1) * self.side + indices % self.size + 1
        wall_cells, target_cells, cell = cells.split([self.wall_count, self.box_count, 1], 1)
        interior = torch.zeros(self.size, self.size, dtype=torch.bool, device=device)
        walls = torch.nn.functional.pad(interior, (1, 1, 1, 1), value=True).flatten() | self._encode_cells(wall_cells)
        boxes = targets = self._encode_cells(target_cells)
        offsets = constant(self.offsets, device)
        for _ in range(4 * self.size):
            is_free = ~(walls | boxes).gather(1, cell + offsets)
            priority = 2 * is_free + PULL_BONUS * boxes.gather(1, cell - offsets) + uniform(self.generator, count, 4)
            offset = offsets[priority.argmax(1, keepdim=True)]
            moves = is_free.any(1, keepdim=True)
            pulls = moves & boxes.gather(1, cell - offset)
            boxes = boxes ^ (pulls & (self._encode_cells(cell - offset) | self._encode_cells(cell)))
            cell = cell + offset * moves
        candidates = torch.stack([walls, targets, boxes, self._encode_cells(cell)], 2)
        return candidates[(boxes & ~targets).sum(1).topk(level_count).indices]

    def _sample_boards(self) -> Tensor:
        """Return a different level for each copy, `[E, side², 4]`."""
        return self.levels[uniform(self.generator, len(self.levels)).topk(len(self.alive)).indices]

    def _encode_cells(self, cells: Tensor) -> Tensor:
        """Convert indices `[N, K]` to a mask `[N, side²]`."""
        return cells.new_zeros(len(cells), self.side**2, dtype=torch.bool).scatter_(1, cells, True)

    def _create_view(self) -> View:
        return View(self.board.view(-1, 1, self.side, self.side, 4)[:, :, 1:-1, 1:-1].byte(), self.alive)

"""A task with a known optimum: it requires messages, and the steps that require one are known."""

import torch
from gymnasium.spaces import Box, Discrete
from pydantic import validate_call
from torch import Tensor

from pipeline.envs.contract import Env, Outcome, View
from pipeline.params import Agents, Share, Steps, Width
from pipeline.runtime import uniform


class Secret(Env):
    """At each step, with probability `chance`, one agent observes a new word, and each earns 1 for selecting it.

    At the other steps, the correct action is an extra word, "nothing".
    """

    fixed_shapes = True

    @validate_call
    def __init__(self, agents: Agents = 3, words: Width = 4, chance: Share = 0.5, max_steps: Steps = 4) -> None:
        self.agents, self.words, self.chance, self.max_steps = agents, words, chance, max_steps
        self.observation_space = Box(0, 1, (words,))
        self.action_space = Discrete(words + 1)

    def reset(self, copies: int, generator: torch.Generator) -> View:
        self.generator = generator
        self.alive = torch.ones(copies, self.agents, dtype=torch.bool, device=generator.device)
        self._sample_word()
        return self._create_view()

    def reset_envs(self, mask: Tensor) -> View:
        return self._create_view()  # steps are independent, and `step` has just sampled a new word

    def step(self, actions: Tensor) -> Outcome:
        reward = (actions == self.word).float()
        self._sample_word()
        return Outcome(self._create_view(), reward, ~self.alive, ~self.alive[:, 0])

    def _sample_word(self) -> None:
        event, word, holder = uniform(self.generator, 3, len(self.alive), 1)
        self.word = torch.where(event < self.chance, (word * self.words).long(), self.words)
        self.holder = (holder * self.agents).long()

    def _create_view(self) -> View:
        is_holder = self.holder == torch.arange(self.agents, device=self.word.device)
        is_word = self.word == torch.arange(self.words, device=self.word.device)
        return View((is_holder[..., None] & is_word[:, None]).float(), self.alive)

"""`tests.recall:Recall`: a task of long episodes that requires both communication and memory."""

import torch
from gymnasium.spaces import Box, Discrete

from pipeline.envs.contract import Env, Outcome, View
from pipeline.runtime import uniform

WORD_COUNT = 4


class Recall(Env):
    """At each step, each agent earns 1 for selecting the current word.

    The word is resampled with probability `chance`, and one agent then observes it for one step. The optimum is 1 for
    each step. It is 1/4 + 3/4 / `agents` without messages, and 1/4 + 3/4 · `chance` for agents that always send and
    have no memory.
    """

    fixed_shapes = True
    observation_space, action_space = Box(0, 1, (WORD_COUNT,)), Discrete(WORD_COUNT)

    def __init__(self, agents=3, chance=0.05, max_steps=3000):
        self.agents, self.chance, self.max_steps = agents, chance, max_steps

    def reset(self, copies, generator):
        self.generator = generator
        self.alive = torch.ones(copies, self.agents, dtype=torch.bool, device=generator.device)
        self.word = torch.zeros(copies, 1, dtype=torch.long, device=generator.device)
        return self.reset_envs(self.alive[:, 0])

    def reset_envs(self, mask):
        """Resample the word where `mask` is true."""
        word, observer = uniform(self.generator, 2, len(mask), 1)
        self.word = torch.where(mask[:, None], (word * WORD_COUNT).long(), self.word)
        observes = mask[:, None] & ((observer * self.agents).long() == torch.arange(self.agents, device=mask.device))
        is_word = self.word == torch.arange(WORD_COUNT, device=mask.device)
        return View((observes[..., None] & is_word[:, None]).float(), self.alive)

    def step(self, actions):
        reward = (actions == self.word).float()
        view = self.reset_envs(uniform(self.generator, len(reward)) < self.chance)
        return Outcome(view, reward, ~self.alive, ~self.alive[:, 0])

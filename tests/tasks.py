"""Small environments for the tests, with ids such as `tests.tasks:Echo`."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch.nn.functional import one_hot

from pipeline.envs.contract import Env, Outcome, View
from pipeline.runtime import uniform
from pipeline.tasks.secret import Secret


class Echo(Env):
    """One step, in which each agent observes one of three cues and earns 1 for the matching action."""

    agents, max_steps = 2, 1
    observation_space = Discrete(3)

    def __init__(self, kind="discrete", scale=1.0):
        self.kind, self.scale = kind, scale
        self.action_space = {
            "discrete": Discrete(3, start=-1),
            "branched": MultiDiscrete([2, 3]),
            "masked": Discrete(3),
            "continuous": Box(10, 14, (1,)),
            "mixed": Dict(number=Box(10, 14, (1,)), choice=Discrete(3)),
        }[kind]

    def reset(self, copies, generator):
        self.cue = (uniform(generator, copies, 2) * 3).long()
        mask = one_hot((self.cue + 1) % 3, 3) == 0 if self.kind == "masked" else None
        self.view = View(self.cue, torch.ones_like(self.cue, dtype=torch.bool), mask=mask)
        return self.view

    def step(self, actions):
        def compute_closeness(number):
            assert number.min() >= 10 and number.max() <= 14
            return 1 - (number[..., 0] - (10 + 2 * self.cue)).abs() / 2

        if self.kind == "masked":
            assert (actions != (self.cue + 1) % 3).all()
        reward = {
            "discrete": lambda: actions == self.cue - 1,
            "branched": lambda: (actions[..., 0] == self.cue % 2) & (actions[..., 1] == self.cue),
            "masked": lambda: actions == self.cue,
            "continuous": lambda: compute_closeness(actions),
            "mixed": lambda: (compute_closeness(actions["number"]) + (actions["choice"] == self.cue)) / 2,
        }[self.kind]()
        return Outcome(self.view, self.scale * reward, self.view.alive, self.view.alive[:, 0])


class Script(Env):
    """Agent a of copy e lives for `lives[e][a]` steps, observes the step count, and earns it plus one.

    It has no `reset_envs`. `corrupt` names the output that becomes invalid.
    """

    observation_space = Box(0, 100, (1,))
    action_space = Discrete(3)

    def __init__(self, lives=((2, 2), (3, 3)), max_steps=10, corrupt=None):
        self.lives, self.agents, self.max_steps, self.corrupt = (torch.tensor(lives), len(lives[0]), max_steps, corrupt)

    def reset(self, copies, generator):
        self.limits, self.step_count = self.lives[torch.arange(copies) % len(self.lives)], 0
        return self._create_view()

    def step(self, actions):
        self.step_count += 1
        view = self._create_view()
        reward = torch.full(self.limits.shape, float(self.step_count))
        if self.corrupt == "reward" and self.step_count == 2:
            reward[0, 1] = torch.inf
        return Outcome(view, reward, self.limits == self.step_count, ~view.alive.any(1))

    def _create_view(self):
        alive = self.limits > self.step_count
        observation = torch.full((*alive.shape, 1), float(self.step_count)).masked_fill(~alive[..., None], torch.nan)
        mask = alive[..., None].repeat(1, 1, 3)
        if self.corrupt == "observation" and self.step_count == 1:
            observation[0, 1] = torch.nan
        if self.corrupt == "mask" and self.step_count == 1:
            mask[0, 1] = False
        return View(observation, alive, mask=mask)


class ResettableScript(Script):
    """`Script` with `reset_envs`, which modifies its tensors in place. An agent also observes its episode's index."""

    observation_space = Box(0, 1000, (2,))
    state_size = 2

    def reset(self, copies, generator):
        self.limits = self.lives[torch.arange(copies) % len(self.lives)]
        self.counters = torch.zeros(copies, self.agents, 2)
        return self._create_view()

    def reset_envs(self, mask):
        self.counters[mask, :, 0] = 0
        self.counters[mask, :, 1] += 1
        return self._create_view()

    def step(self, actions):
        step_count = self.counters[..., 0].add_(1)
        view = self._create_view()
        return Outcome(view, step_count, self.limits == step_count, ~view.alive.any(1))

    def figures(self):
        return {"final_step": self.counters[:, 0, 0]}

    def _create_view(self):
        return View(self.counters, self.limits > self.counters[..., 0], state=self.counters[:, 0])


class FixedSpeaker(Secret):
    """The first agent always holds the secret, as a one-way channel needs when everyone initiates."""

    def _sample_word(self):
        super()._sample_word()
        self.holder = torch.zeros_like(self.holder)


class Crashing(Secret):
    """Kills its process during the first step at which the file `trigger` exists, and deletes that file."""

    def __init__(self, trigger, **options):
        super().__init__(**options)
        self.trigger = Path(trigger)

    def step(self, actions):
        with suppress(FileNotFoundError):
            self.trigger.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(actions)

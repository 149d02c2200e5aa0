"""Environments as users of other libraries write them."""

import os
import random
import signal
import sys
import time
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

NESTED_SPACE = spaces.Dict(
    box=spaces.Box(-1, 1, (2, 2), np.float64),
    counts=spaces.Box(2, 5, (2,), np.int32),
    nested=spaces.Tuple([spaces.Discrete(3, start=4), spaces.Dict(bits=spaces.MultiBinary([2, 2]))]),
    either=spaces.OneOf([spaces.Discrete(2, start=1), spaces.Box(0.1, 0.3, (), np.float64)]),
    table=spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, 1], [2, 3]]),
)


class Sampler(gymnasium.Env):
    """Returns samples of its observation space, and asserts that actions are in its action space."""

    SPACES: ClassVar = {
        "everything": NESTED_SPACE,
        "text": spaces.Text(9, min_length=0, charset="aé中 7"),
        "sequence": spaces.Dict(path=spaces.Sequence(spaces.Discrete(2))),
        "graph": spaces.Graph(spaces.Discrete(2), None),
        "narrow": spaces.Dict(
            choices=spaces.MultiDiscrete([3, 4], np.int32),
            bytes=spaces.MultiDiscrete([3, 4], np.uint8),
            level=spaces.Box(0, 9, (2,), np.uint16),
            count=spaces.Box(1, 9, (), np.uint64),
            gear=spaces.Discrete(3, start=1, dtype=np.int8),
        ),
        "picture": spaces.Box(0, 255, (9, 14, 3), np.uint8),
    }

    def __init__(self, observation_kind="everything", action_kind="everything", seeded=True):
        self.observation_space, self.action_space, self.seeded = (
            self.SPACES[observation_kind],
            self.SPACES[action_kind],
            seeded,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        return self._sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self._sample_observation(), self.np_random.random(), self.np_random.random() < 0.3, False, {}

    def _sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Shifts(ParallelEnv):
    """Agents join and leave by `timetable`, with one character for each step. An agent observes the time, and earns it
    plus one. `x`: it acts. In its last step, `T`: it terminates; `C`: it is truncated; `V`: it is removed with no flag.
    """

    metadata: ClassVar = {}
    render_mode = None

    def __init__(self, timetable, mask_in=None, has_positions=False):
        self.timetable, self.possible_agents, self.mask_in, self.has_positions = (
            timetable,
            list(timetable),
            mask_in,
            has_positions,
        )

    def observation_space(self, agent):
        clock = spaces.Box(0, 99, (1,))
        masked = spaces.Dict([("observation", clock), ("action_mask", spaces.MultiBinary(3))])
        return masked if self.mask_in == "observation" else clock

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.array([self.time, -self.time])

    def reset(self, seed=None, options=None):
        self.time = 0
        return self._observe([])

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        assert not self.mask_in or set(actions.values()) <= {self.time % 3}
        codes = {agent: self.timetable[agent][self.time] for agent in actions}
        self.time += 1
        observations, infos = self._observe([agent for agent, code in codes.items() if code in "TC"])
        flags = [{agent: code == end for agent, code in codes.items() if code != "V"} for end in "TC"]
        return observations, dict.fromkeys(actions, self.time), *flags, infos

    def _observe(self, leaving):
        self.agents = [agent for agent, plan in self.timetable.items() if plan[self.time : self.time + 1].strip()]
        observations, infos = {}, {}
        for agent in reversed(self.agents + leaving):
            mask = (np.arange(3) == self.time % 3) * np.int8(agent in self.agents)
            clock = np.array([self.time], np.float32)
            observations[agent] = (
                {"action_mask": mask, "observation": clock} if self.mask_in == "observation" else clock
            )
            infos[agent] = {"action_mask": mask} if self.mask_in == "info" else {}
            if self.has_positions:
                infos[agent] |= {"position": (int(agent[-1]) ** 2, 0), "neighbours": ["a_2", "a_1"]}
        return observations, infos


class Street(gymnasium.Env):
    """The correct action repeats four cues, one from each kind of field."""

    action_space = spaces.MultiBinary(4)
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (18, 22, 3), np.uint8),
        rel_gps=spaces.Box(-500, 500, (2,), np.float64),
        carrying=spaces.Box(0, 9, (2, 2), np.int64),
        goal=spaces.Dict(house_numbers=spaces.Discrete(2), street_names=spaces.Text(20)),
        visible_text=spaces.Dict(house_numbers=spaces.Box(-1, 9, (3,), np.int64), street_names=spaces.Text(20)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generator = self.np_random
        lit, east, odd, signed = cues = generator.integers(2, size=4)
        image = generator.integers(120, size=(18, 22, 3), dtype=np.uint8)
        image[4:12, 6:14, 2 * lit] += 130
        self.answer, self.observation = (
            cues,
            {
                "image": image,
                "rel_gps": generator.uniform(100, 400, 2) * [2 * east - 1, 1],
                "carrying": np.zeros((2, 2), np.int64),
                "goal": {"house_numbers": odd, "street_names": "Rue Émile 7"},
                "visible_text": {"house_numbers": np.full(3, -1), "street_names": "Rue ÉMILE" * signed},
            },
        )
        return self.observation, {}

    def step(self, action):
        return self.observation, np.mean(action == self.answer), True, False, {}


def turn_based():
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.env()
    env.metadata = env.metadata | {"is_parallelizable": False}
    return env


def fixed_vmas():
    import vmas

    return vmas.make_env("simple_speaker_listener", num_envs=4, dict_spaces=True, continuous_actions=False, max_steps=3)


SINGLETON = Sampler()


def singleton():
    return SINGLETON


class RandomTimetable(Shifts):
    """Draws a timetable and rewards from its seed. Any agent that acts during the episode may be paid at any step."""

    def __init__(self):
        super().__init__({f"agent_{index}": "" for index in range(5)})

    def reset(self, seed=None, options=None):
        self.random = generator = np.random.default_rng(seed)
        length = generator.integers(2, 9)
        for agent in self.possible_agents:
            start, end = sorted(generator.integers(length, size=2))
            schedule = " " * start + "x" * (end - start) + generator.choice(list("TCV"))
            self.timetable[agent] = schedule * (generator.random() < 0.7)
        self.timetable["agent_0"] = "x" * (length - 1) + generator.choice(list("TC"))
        return super().reset()

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        payees = [agent for agent, schedule in self.timetable.items() if schedule and self.random.random() < 0.6]
        return observations, {agent: self.random.normal() + actions.get(agent, 0) for agent in payees}, *rest


class RandomTurns(AECEnv):
    """Agents join and leave between cycles. Rewards are paid at reset, at any turn, and when an agent is removed."""

    metadata: ClassVar = {"is_parallelizable": True}
    render_mode = None

    def __init__(self, accumulates=True):
        self.possible_agents, self.accumulates = [f"agent_{index}" for index in range(5)], accumulates

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.time], np.float32)

    def reset(self, seed=None, options=None):
        self.random, self.time, self.waiting = np.random.default_rng(seed), 0, self.possible_agents[::-1]
        self.agents, self.rewards, self._cumulative_rewards = [], {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}
        self._add_agent(), self._add_agent()
        self.agent_selection = self.agents[0]
        self._pay_rewards(0)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            self._pay_rewards(0)
            if self.agents and not any([*self.terminations.values(), *self.truncations.values()]):
                self.agent_selection = self.agents[0]
            return
        self._cumulative_rewards[agent] = 0
        self._pay_rewards(action)
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if agent == self.agents[-1]:
            self.time += 1
            for other in self.agents:
                self.terminations[other], self.truncations[other] = (self.random.random(2) < 0.2).tolist()
            if self.waiting and self.random.random() < 0.5:
                self._add_agent()
            self._deads_step_first()

    def _add_agent(self):
        self.agents.append(agent := self.waiting.pop())
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent], self.truncations[agent], self.infos[agent] = False, False, {}

    def _pay_rewards(self, action):
        self.rewards = {agent: self.random.normal() + action for agent in self.agents}
        if self.accumulates:
            self._accumulate_rewards()


class TupleTeam(gymnasium.Env):
    """Three agents with a list of rewards, as in lbforaging. With `per_agent`, each terminates separately."""

    observation_space = spaces.Tuple([spaces.Box(0, 99, (1,))] * 3)
    action_space = spaces.Tuple([spaces.Discrete(3)] * 3)

    def __init__(self, per_agent=False, shared_reward=False):
        self.per_agent, self.shared_reward = per_agent, shared_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.lives = 0, self.np_random.integers(1, 8, 3)
        return (np.zeros(1, np.float32),) * 3, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        rewards, ended = self.np_random.normal(size=3) + action, self.lives <= self.time
        reward = rewards.sum() if self.shared_reward else list(rewards)
        terminated = list(ended) if self.per_agent else ended.all()
        return (np.full(1, self.time, np.float32),) * 3, reward, terminated, self.time == 5, {}


class Countdown(gymnasium.Env):
    """Pays `reward` at step `length`, and ends. `attributes` are set on the instance."""

    action_space = spaces.Discrete(2)
    open_count = 0

    def __init__(self, length=3, space=None, observation=0, reward=1, **attributes):
        self.length, self.observation, self.reward = length, observation, reward
        self.observation_space = space or spaces.Discrete(2)
        vars(self).update(attributes)
        Countdown.open_count += 1

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observation, {}

    def step(self, action):
        assert self.time < self.length, "stepped after its end"
        self.time += 1
        return self.observation, self.reward if self.time == self.length else 0, self.time == self.length, False, {}

    def close(self):
        Countdown.open_count -= 1


class GloballyRandom(Countdown):
    def __init__(self):
        super().__init__(reward=np.random.rand())

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + random.random() + np.random.rand(), *rest


class Reporter(ParallelEnv):
    """Two roles. `scout_1` leaves after one step, and the others after two. `create_infos(env)` gives the infos."""

    possible_agents = ("scout_0", "scout_1", "runner_0")

    def __init__(self, create_infos=None):
        self.create_infos = create_infos or (lambda env: {"runner_0": {"distance": env.seed % 7}})

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.seed = list(self.possible_agents), 0, seed
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.time += 1
        terminated = {agent: self.time == (1 if agent == "scout_1" else 2) for agent in actions}
        self.agents = [agent for agent in actions if not terminated[agent]]
        return dict.fromkeys(actions, 0), dict.fromkeys(actions, 1), terminated, {}, self.create_infos(self)


class GlobalWalk(Countdown):
    """Draws from both global generators at every call. Outside the process `parent_id`, a step has the `fault`."""

    def __init__(self, parent_id, fault=None):
        super().__init__(space=spaces.Box(0, 9, (1,)), reward=np.random.rand())
        self.is_worker, self.fault = os.getpid() != parent_id, fault
        if self.is_worker and (fault == "create" or "torch" in sys.modules):
            raise RuntimeError("cannot create it here")

    def reset(self, *, seed=None, options=None):
        self.length, self.observation = random.randint(1, 4), np.random.rand(1)
        return super().reset()

    def step(self, action):
        if self.is_worker:
            print("this must not corrupt a reply")
            faults = {
                "exception": lambda: 1 / 0,
                "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hang": lambda: time.sleep(600),
            }
            faults.get(self.fault, bool)()
        self.observation = np.random.randn(1) + random.random() + action
        *values, _ = super().step(action)
        return *values, {"noise": random.random(), "callback": lambda: None}


class Painter(Countdown):
    def __init__(self, paint, render_mode=None):
        super().__init__(paint=paint, render_mode=render_mode)

    def render(self):
        assert self.render_mode == "rgb_array"
        return self.paint(self)


def call(function, **options):
    """Lets a test pass any factory through `env.options`."""
    return function(**options)

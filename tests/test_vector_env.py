import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import one_hot

from pipeline.envs import vector_env as vector_env_module
from pipeline.envs.contract import Env, Outcome, View
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.runtime import uniform
from pipeline.tasks.secret import Secret
from tests.tasks import ResettableScript, Script


def start(env, num_envs=2, seed=0, **options):
    vector_env = VectorEnv(env, "task", {})
    vector_env.reset(num_envs, torch.Generator().manual_seed(seed), **options)
    return vector_env


def run_steps(vector_env, count):
    actions = torch.zeros(*vector_env.view.alive.shape, vector_env.spec.actions.size)
    return [vector_env.step(actions) for _ in range(count)]


def simulate_episode(lives, max_steps):
    """Return the expected steps of a `Script` episode, as (reward, terminated, truncated, alive), and its metrics."""
    length, steps = min(max(lives), max_steps), []
    for step in range(1, length + 1):
        reward = [step * (life >= step) for life in lives]
        terminated = [life == step for life in lives]
        truncated = [life > step == length for life in lives]
        steps.append((reward, terminated, truncated, [life > step < length for life in lives]))
    total = sum(sum(step[0]) for step in steps)
    agent_steps = sum(min(life, length) for life in lives)
    return steps, {"return": total / np.count_nonzero(lives), "steps": length, "agent_steps": agent_steps}


LIVES = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=4)


@given(LIVES, st.integers(1, 7), st.sampled_from([Script, ResettableScript]), st.booleans())
def test_transitions_equal_a_loop_over_single_episodes(lives, max_steps, env_type, autoreset):
    vector_env = start(env_type(lives, max_steps), len(lives), autoreset=autoreset)
    longest = min(max(map(max, lives)), max_steps)
    transitions = run_steps(vector_env, 16 if autoreset else longest)
    assert autoreset or vector_env.done.all()
    for index, own_lives in enumerate(lives):
        steps, metrics = simulate_episode(own_lives, max_steps)
        final_step = len(steps) if env_type is ResettableScript else longest
        for count, transition in enumerate(transitions):
            phase = count % (final_step + 1) if autoreset else count
            is_reset = autoreset and phase == final_step
            idle = *[[0] * 3] * 3, [is_reset and life > 0 for life in own_lives]
            actual = transition.reward, transition.terminated, transition.truncated, transition.view.alive
            assert tuple(values[index].tolist() for values in actual) == (steps[phase] if phase < len(steps) else idle)
            assert transition.running[index] == (phase < len(steps))
            assert transition.finished[index] == (phase == final_step - 1)
            if transition.finished[index]:
                assert {name: transition.metrics[name][index].item() for name in metrics} == pytest.approx(metrics)


def test_only_the_ended_copy_is_reset_and_earlier_outputs_are_not_modified():
    transitions = run_steps(start(ResettableScript([(2, 2), (9, 9)]), autoreset=True), 4)
    observations = torch.stack([transition.view.observation["observation"][:, 0] for transition in transitions], 1)
    assert observations.tolist() == [[[1, 0], [0, 0], [0, 1], [1, 1]], [[1, 0], [2, 0], [3, 0], [4, 0]]]
    assert transitions[2].view.state[:, 1].tolist() == [[0, 1], [3, 0]]
    assert transitions[1].metrics["final_step"][0] == 2


def test_a_truncated_agent_gets_its_final_observation_while_another_copy_resets():
    transition = run_steps(start(ResettableScript([(2, 2), (9, 1)], max_steps=3), autoreset=True), 3)[-1]
    assert transition.truncated.tolist() == [[False, False], [True, False]]
    assert transition.view.alive.tolist() == [[True, True], [False, False]]
    assert transition.view.observation["observation"][1].tolist() == [[3, 0], [0, 0]]


def test_stagger_desynchronizes_episodes_and_finishes_only_whole_ones():
    vector_env = start(ResettableScript([(99, 99)], max_steps=10), 200, autoreset=True, stagger=True)
    transitions = run_steps(vector_env, 33)
    reset_counts = torch.stack([~transition.running for transition in transitions]).sum(1)
    assert reset_counts[1:11].min() > 5 and reset_counts[:11].sum() == 200
    assert all((transition.metrics["steps"][transition.finished] == 10).all() for transition in transitions)
    assert sum(transition.finished.sum() for transition in transitions[11:]) == 400
    assert sum(transition.truncated[:, 0].sum() for transition in transitions[:10]) == 200


class LegacySecret(Env):
    """Written for the contract of version 1: it has a state, and no `reset_envs`."""

    agents, max_steps, state_size, fixed_shapes = 3, 2, 4, True
    observation_space, action_space = Box(0, 1, (4,)), Discrete(4)

    def reset(self, copies, generator):
        self.copies, self.generator = copies, generator
        self.close = torch.zeros(copies)  # version 1 did not reserve this name
        return self._sample_view()

    def step(self, actions):
        is_correct = actions == self.word[:, None]
        never = torch.zeros_like(is_correct)
        return Outcome(self._sample_view(), is_correct.float(), never, never[:, 0])

    def figures(self):
        return {"success": self.word >= 0}

    def _sample_view(self):
        word, holder = uniform(self.generator, 2, self.copies)
        self.word, is_holder = (word * 4).long(), one_hot((holder * 3).long(), 3)
        state = one_hot(self.word, 4).float()
        return View(is_holder[..., None] * state[:, None], torch.ones_like(is_holder, dtype=torch.bool), state=state)


def test_an_env_of_version_1_runs_unchanged():
    vector_env = start(LegacySecret(), 5, autoreset=True, stagger=True)
    assert not vector_env.can_reset_envs and not vector_env.has_static_shapes
    transitions = [vector_env.step(vector_env.view.state.argmax(2, keepdim=True).float()) for _ in range(6)]
    assert [transition.running.sum() for transition in transitions] == [5, 5, 0] * 2
    assert [transition.finished.sum() for transition in transitions] == [0, 5, 0] * 2
    assert transitions[4].metrics["return"].tolist() == [2] * 5 and transitions[4].metrics["success"].all()
    vector_env.close()


def test_the_state_can_be_omitted():
    vector_env = VectorEnv(LegacySecret(), "task", {}, use_state=False)
    assert vector_env.reset(2, torch.Generator()).state is None and vector_env.spec.state_size == 0
    assert run_steps(vector_env, 1)[0].view.state is None


class Constant(Env):
    agents, max_steps, action_space = 2, 3, Discrete(2)

    def __init__(self, space, observation, reward=None, **parts):
        self.observation_space, self.view = space, View(observation, torch.tensor([[True, False]]), **parts)
        self.reward = torch.zeros(1, 2) if reward is None else reward

    def reset(self, copies, generator):
        return self.view

    def step(self, actions):
        return Outcome(self.view, self.reward, torch.zeros(1, 2, dtype=torch.bool), torch.zeros(1, dtype=torch.bool))


def test_absent_agents_get_usable_values_and_float64_is_kept():
    space = Dict(metres=Box(0, 1e7, (1,), np.float64), ids=MultiDiscrete([[2, 2]], start=[[3, 5]]))
    metres = torch.tensor([[[5_400_000.2], [torch.nan]]], dtype=torch.float64)
    parts = {"mask": torch.tensor([[[1, 0], [0, 0]]]), "positions": metres, "neighbours": torch.tensor([[[1], [77]]])}
    view = start(Constant(space, {"metres": metres, "ids": torch.tensor([[[[4, 6]], [[-9, 0]]]])}, **parts), 1).view
    assert view.observation["observation.metres"].flatten().tolist() == [5_400_000.2, 0]
    assert view.observation["observation.ids"].flatten().tolist() == [4, 6, 3, 5]
    assert view.mask[0, 1].all() and view.positions[0, 1] == 0 and view.neighbours[0, 1] == -1


ZEROS = torch.zeros(1, 2)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Script(corrupt="reward"), "task, copy 0, agent 1, step 1: its reward is not finite"),
        (Script(corrupt="observation"), "agent 1, step 1: its observation is not finite"),
        (Script(corrupt="mask"), "agent 1, step 1: its action mask allows no action"),
        (Constant(Box(0, 255, (), np.uint8), ZEROS + 0.9), "its observation has a value that is no uint8"),
        (Constant(Discrete(3), ZEROS + 3), "its observation is outside its space"),
        (Constant(Box(0, 1, (2, 3)), torch.zeros(1, 2, 3, 2)), r"observation has the shape \(1, 2, 3, 2\)"),
        (Constant(Discrete(3), np.zeros((1, 2))), "observation must be a tensor"),
        (Constant(Discrete(3), ZEROS, torch.zeros(1, 2, 1)), r"reward has the shape \(1, 2, 1\)"),
        (Constant(Discrete(3), ZEROS, mask=torch.ones(1, 2, 3)), "its action mask has 3 entries, not 2"),
        (Constant(Discrete(3), ZEROS, neighbours=torch.full((1, 2, 1), 2)), "a neighbour is no agent's index"),
        (Constant(Discrete(3), ZEROS, state=ZEROS), "its state has 2 numbers, and its state_size is 0"),
    ],
)
def test_invalid_outputs_are_rejected_by_name(env, message):
    with pytest.raises(ParleyError, match=message):
        run_steps(start(env, 1), 2)


RESERVED = "steps agent_steps messages messages_sent message_rate peak_messages bits_per_episode about controls ci95"


@pytest.mark.parametrize(
    ("figures", "score", "message"),
    [
        *[({name: 1.0}, "return", f"'{name}' has a name that Parley reserves") for name in RESERVED.split()],
        ({"distance": torch.nan}, "return", "'distance' must be finite, not nan"),
        ({"success": 80.0}, "return", "'success' must be between 0 and 1, not 80"),
        ({"success": torch.nan}, "return", "'success' must be between 0 and 1, not nan"),
        ({"distance": [1.0, 2.0]}, "return", "'distance' must be a tensor with one value for each"),
        ({"success": 1.0}, "sucess", "Env.score: sucess is unknown: did you mean success"),
    ],
)
@pytest.mark.parametrize("env_type", [Secret, LegacySecret])
def test_invalid_metrics_are_rejected_by_name(env_type, figures, score, message):
    env = env_type()
    env.score, env.figures = score, lambda: {name: torch.tensor([value] * 2) for name, value in figures.items()}
    with pytest.raises(ParleyError, match=message):
        VectorEnv(env, "task", {}).probe_episode(torch.Generator())


def test_a_metric_is_only_validated_when_its_episode_ends():
    env = ResettableScript([(1, 1), (3, 3)])
    env.figures = lambda: {"return": torch.where(env.counters[:, 0, 0] == env.limits[:, 0], 7, torch.nan)}
    transitions = run_steps(start(env), 3)
    assert [transition.metrics["return"][transition.finished].tolist() for transition in transitions] == [[7], [], [7]]


def test_an_endless_task_trains_but_is_not_evaluated(monkeypatch):
    monkeypatch.setattr(vector_env_module, "MAX_STEPS", 20)
    monkeypatch.setattr(vector_env_module, "DEFAULT_EPISODE_STEPS", 5)
    vector_env = start(Script([(99, 99)], max_steps=None), autoreset=True)
    assert not vector_env.has_step_limit and vector_env.max_steps == 5
    assert all(transition.view.alive.all() for transition in run_steps(vector_env, 30))
    with pytest.raises(ParleyError, match=r"env\.max_steps: set it"):
        run_steps(start(vector_env.env), 20)


def test_global_generators_follow_the_seed_and_do_not_repeat_at_restarts():
    class GloballyRandom(Script):
        def reset(self, copies, generator):
            draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
            return super().reset(copies, generator)

    draws = []
    for seed in (0, 1, 0):
        run_steps(start(GloballyRandom([(1, 1)]), seed=seed, autoreset=True), 2)
    assert draws[:2] == draws[4:] and len(np.unique(draws)) == 12

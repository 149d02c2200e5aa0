import gc
import sys
from collections import Counter
from ctypes.util import find_library
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
import vmas
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit
from minigrid.wrappers import PositionBonus
from pettingzoo.utils import parallel_to_aec
from torch.testing import assert_close

from pipeline.communication import gates
from pipeline.config.schema import EnvParams
from pipeline.envs.adapters.base import draw_seeds
from pipeline.envs.registry import create_vector_env
from pipeline.envs.spaces import describe_field
from pipeline.errors import ParleyError
from pipeline.runtime import create_generator
from pipeline.storage.rollouts import encode_segment, read_rollouts, write_rollouts
from pipeline.training.unroll import evaluate_actions
from pipeline.trees import concatenate_trees, index_tree
from tests.foreign import Countdown, GloballyRandom, Painter, RandomTimetable, RandomTurns, Shifts, TupleTeam
from tests.helpers import CPU, ROOT, SHORT_RUN, TINY, create_env, create_round, create_segment, create_team
from tests.shell import run_command

SMALL_SIZES = {"train": {"num_envs": 8}, "collect": {"episodes": 4}, "evaluate": {"episodes": 4}}
TIMETABLE = {"a_0": "xxxxC", "a_1": "xT xT", "a_2": "  xV", "a_3": "C  xC"}
ENVIRONMENTS = {
    "every space": ("tests.foreign:Sampler", {}),
    "text": ("tests.foreign:Sampler", {"observation_kind": "text"}),
    "picture": ("tests.foreign:Sampler", {"observation_kind": "picture"}),
    "street": ("tests.foreign:Street", {}),
    "shifts": ("tests.foreign:Shifts", {"timetable": TIMETABLE, "mask_in": "info", "has_positions": True}),
    "aec": ("mpe2.simple_spread_v4:env", {"max_cycles": 3}),
    "roles": ("mpe2.simple_speaker_listener_v4:parallel_env", {"max_cycles": 3, "continuous_actions": True}),
    "cartpole": ("gymnasium:make", {"id": "CartPole-v1"}),
    "minigrid": ("gymnasium:make", {"id": "minigrid:MiniGrid-GoToDoor-5x5-v0"}),
    "foraging": ("gymnasium:make", {"id": "lbforaging:Foraging-2s-8x8-2p-2f-coop-v3", "max_episode_steps": 3}),
    "rware": ("gymnasium:make", {"id": "rware:rware-tiny-2ag-v2", "max_steps": 3}),
    "pursuit": ("pettingzoo.sisl.pursuit_v6:parallel_env", {"max_cycles": 2, "n_pursuers": 2, "n_evaders": 2}),
    "zombies": ("pettingzoo.butterfly.knights_archers_zombies_v11:env", {"max_cycles": 2}),
    "multiwalker": ("pettingzoo.sisl.multiwalker_v10:parallel_env", {"max_cycles": 2}),
    "vmas": ("vmas:make_env", {"scenario": "navigation", "max_steps": 3}),
    "vmas roles": ("tests.foreign:fixed_vmas", {}),
}
OPENGL_ENVIRONMENTS = ["foraging", "rware", "vmas"]


def wrap_factory(function, **params):
    return create_vector_env(EnvParams(id="tests.foreign:call", options={"function": function}, **params), workers=1)


def record_segment(name, episode_count=6, **options):
    vector_env = create_env(name, **options)
    return create_segment(create_team(vector_env), vector_env, gates.always, episode_count)


def list_seeds(count):
    return draw_seeds(create_generator(CPU, 0, "env"), count)


def run_policy(vector_env, num_envs=2, seed=0, policy=None):
    """Return the metrics of one episode in each environment, with the sum of the training rewards as `reward`."""
    vector_env.reset(num_envs, create_generator(CPU, seed, "env"))
    shape, metrics, reward = (num_envs, vector_env.env.agents, vector_env.spec.actions.size), {}, 0
    while not vector_env.done.all():
        transition = vector_env.step(policy(shape) if policy else torch.ones(shape))
        reward += transition.reward.sum(1)
        for name, values in transition.metrics.items():
            metrics[name] = torch.where(transition.finished, values, metrics.get(name, 0))
    return metrics | {"reward": reward}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_episodes_follow_the_seed_and_are_identical_after_storage(name, tmp_path):
    if name == "multiwalker":
        pytest.importorskip("Box2D")
    vector_env = create_env(ENVIRONMENTS[name][0], **ENVIRONMENTS[name][1])
    team, spec = create_team(vector_env), vector_env.spec
    first, other, repeated = (create_segment(team, vector_env, episode_count=3, seed=seed) for seed in (0, 1, 0))
    assert encode_segment(first, spec).equals(encode_segment(repeated, spec))
    assert not encode_segment(first, spec).equals(encode_segment(other, spec))

    write_rollouts([first], tmp_path, spec, None)
    (stored,) = read_rollouts(tmp_path, spec, team.config.channel.protocol, 10**6, CPU)
    assert_close(*(index_tree(run.view.observation, run.active) for run in (stored, first)), atol=0, rtol=0)
    assert_close(evaluate_actions(team, stored)[0][stored.active], first.log_prob[first.active], atol=1e-4, rtol=1e-4)


def loop_parallel(env, seed):
    env.reset(seed=seed)
    returns, step_count = Counter(), 0
    while env.agents:
        returns.update(dict.fromkeys(env.agents, 0))
        returns.update(env.step(dict.fromkeys(env.agents, 1))[1])
        step_count += 1
    return returns, step_count


def loop_aec(env, seed):
    env.reset(seed=seed)
    returns = Counter()
    for agent in env.agent_iter():
        _, reward, terminated, truncated, _ = env.last()
        returns[agent] += reward
        env.step(None if terminated or truncated else 1)
    return returns, env.unwrapped.time


def loop_gymnasium(env, seed):
    env.reset(seed=seed)
    returns, done = Counter(), False
    while not done:
        _, rewards, terminated, truncated, _ = env.step((1, 1, 1))
        returns.update(dict(enumerate(np.atleast_1d(rewards))))
        done = np.all(terminated) or truncated
    return returns, env.time


@pytest.mark.parametrize(
    ("factory", "loop"),
    [
        (RandomTimetable, loop_parallel),
        (RandomTurns, loop_aec),
        (TupleTeam, loop_gymnasium),
        (partial(TupleTeam, per_agent=True), loop_gymnasium),
        (partial(TupleTeam, shared_reward=True), loop_gymnasium),
    ],
)
def test_returns_equal_a_literal_loop_over_the_library_api(factory, loop, monkeypatch):
    """Covers the episodes after `reset` and after `reset_envs`, in the metrics and in the training rewards."""
    vector_env, seeds, episodes = wrap_factory(factory), {}, []
    vector_env.reset(6, torch.Generator())
    for index, runner in vector_env.env.pool.local.runners.items():

        def record_seed(seed, index=index, reset=runner.instance.reset):
            seeds[index] = seed
            return reset(seed=seed)

        monkeypatch.setattr(runner.instance, "reset", record_seed)
    vector_env.reset(6, torch.Generator().manual_seed(0), autoreset=True)
    totals = torch.zeros(6)
    while len(episodes) < 150:
        transition = vector_env.step(torch.ones(6, vector_env.env.agents, vector_env.spec.actions.size))
        totals = totals * transition.running + transition.reward.sum(1)
        for index in transition.finished.nonzero()[:, 0].tolist():
            returns, step_count = loop(factory(), seeds[index])
            actual = [totals[index], *(transition.metrics[name][index] for name in ("team_return", "return", "steps"))]
            expected = [returns.total(), returns.total(), returns.total() / len(returns), step_count]
            assert torch.stack(actual).tolist() == pytest.approx(expected, abs=1e-4)
            episodes.append(seeds[index])
    assert len(set(episodes)) == len(episodes)


def test_the_aec_and_parallel_forms_of_an_environment_give_the_same_metrics():
    names = "mpe2.simple_spread_v4:env", "mpe2.simple_spread_v4:parallel_env"
    assert_close(*(run_policy(create_env(name, max_cycles=4)) for name in names))


def test_a_gymnasium_episode_equals_that_of_the_bare_environment():
    segment = record_segment("gymnasium:make", id="CartPole-v1", max_episode_steps=18)
    assert segment.terminated.any() and segment.truncated.any()
    for index, seed in enumerate(list_seeds(6)):
        env = gymnasium.make("CartPole-v1", max_episode_steps=18)
        expected = [env.reset(seed=seed)[0]]
        for action in segment.action[:, index][segment.active[:, index]]:
            observation, _, terminated, truncated, _ = env.step(int(action))
            expected.append(observation)
        assert terminated == segment.terminated[:, index].any() and (terminated or truncated)
        expected = expected[:-1] if terminated else expected
        assert np.array_equal(segment.view.observation["observation"][: len(expected), index, 0], expected)


def test_agents_leave_join_late_and_return():
    segment = record_segment("tests.foreign:Shifts", episode_count=1, timetable=TIMETABLE)

    def list_steps(flags):
        return [column.nonzero().flatten().tolist() for column in flags[:, 0].T]

    assert list_steps(segment.view.alive) == [[0, 1, 2, 3, 4], [0, 1, 3, 4], [2, 3], [0, 3, 4]]
    assert list_steps(segment.terminated) == [[], [1, 4], [3], []]
    assert list_steps(segment.truncated) == [[4], [], [], [0, 4]]
    assert segment.reward[:, 0].T.tolist()[1:3] == [[1, 2, 0, 4, 5, 0], [0, 0, 3, 4, 0, 0]]
    assert segment.view.observation["observation"][[1, 5], 0, 3, 0].tolist() == [1, 5]
    assert segment.view.state[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    matrix, alive = segment.traffic.compute_matrix(), segment.view.alive
    assert not (matrix.any(3) & ~alive).any() and not (matrix.any(2) & ~alive & ~segment.continues).any()


@pytest.mark.parametrize("convert", [lambda env: env, parallel_to_aec])
def test_the_return_is_per_agent_that_took_part(convert):
    timetable = {f"agent_{index}": "xT" * (index < 2) for index in range(20)}
    assert run_policy(wrap_factory(lambda: convert(Shifts(timetable))))["return"].tolist() == [3, 3]


@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_masks_are_applied_and_ignored_for_absent_agents(mask_in):
    segment = record_segment("tests.foreign:Shifts", timetable=TIMETABLE, mask_in=mask_in)
    assert segment.action[:5, 0, 0, 0].tolist() == [0, 1, 2, 0, 1]
    assert not segment.log_prob[segment.active].any()


def test_positions_and_neighbours_come_from_info():
    vector_env = create_env("tests.foreign:Shifts", timetable=dict.fromkeys(TIMETABLE, "T"), has_positions=True)
    vector_env.reset(1, torch.Generator(), autoreset=True)
    for _ in range(2):
        view = vector_env.step(torch.zeros(1, 4, 1)).view
    assert view.positions[0, :, 0].tolist() == [0, 1, 4, 9] and view.neighbours[0].tolist() == [[2, 1, -1, -1]] * 4


def test_only_the_speaker_observes_the_goal():
    goal = record_segment("speaker_listener", 2, max_cycles=2).view.observation["observation.0"]
    assert goal[:, :, 0].any() and not goal[:, :, 1].any()


def test_a_new_name_gets_the_role_of_its_prefix():
    roster = create_env("speaker_listener").roster
    assert roster.find_roles(["listener_7", "speaker_0"]) == [1, 0]
    with pytest.raises(ParleyError, match="knows no agent 'drone_0'"):
        roster.find_roles(["drone_0"])


@pytest.mark.parametrize("scenario", ["navigation", "wheel", "balance"])
def test_a_vmas_episode_equals_the_bare_one_and_its_step_limit_truncates(scenario):
    segment = record_segment("vmas:make_env", scenario=scenario, max_steps=4, terminated_truncated=True)
    assert segment.truncated[3].all() and not segment.terminated.any()
    env = vmas.make_env(scenario, num_envs=6)
    env.reset(seed=list_seeds(1)[0])
    for step in range(4):
        observations, rewards, *_ = env.step(list(segment.action[step].unbind(1)))
        assert torch.stack(observations, 1).equal(segment.view.observation["observation"][step + 1])
        assert torch.stack(rewards, 1).view(6, -1).equal(segment.reward[step])


@pytest.mark.parametrize("name", ["vmas", "vmas roles"])
def test_vmas_resets_only_the_masked_copies_from_the_generator(name):
    env, mask, views = create_env(ENVIRONMENTS[name][0], **ENVIRONMENTS[name][1]).env, torch.arange(6) % 3 == 2, []
    for _ in range(2):
        initial = env.reset(6, torch.Generator().manual_seed(0))
        views.append(env.reset_envs(mask))
    assert_close(*views, atol=0, rtol=0)
    assert (views[0].positions != initial.positions).flatten(1).any(1).equal(mask)


@pytest.mark.parametrize(
    "factory",
    [
        partial(Countdown, 31, episode_limit=30),
        partial(Countdown, 21, max_steps=20),
        partial(Countdown, 30, max_steps=2e1),
        lambda: TimeLimit(Countdown(30), 30),
        partial(Countdown, 30),
    ],
)
def test_no_step_limit_is_guessed(factory, monkeypatch):
    monkeypatch.setattr("pipeline.envs.vector_env.DEFAULT_EPISODE_STEPS", 10)
    vector_env = wrap_factory(factory)
    assert not vector_env.has_step_limit and run_policy(vector_env, 1)["return"] == 1


@pytest.mark.parametrize(
    ("max_steps", "steps", "description"),
    [
        (None, 20, "the environment's own limit of 20 steps"),
        (60, 20, "the environment's own limit of 20 steps, which precedes env.max_steps: 60"),
        (5, 5, "a limit of 5 steps"),
    ],
)
def test_the_lower_step_limit_applies_and_is_named(max_steps, steps, description):
    vector_env = wrap_factory(lambda: TimeLimit(Countdown(99), 20), max_steps=max_steps)
    assert run_policy(vector_env, 1)["steps"] == steps and vector_env.describe_step_limit() == description


def replace_attribute(name, value):
    """Return a factory of `Shifts` environments whose class has `value` as its attribute `name`."""
    return partial(type("Custom", (Shifts,), {name: value}), {"a": "xxC"})


@pytest.mark.parametrize(
    ("state", "use_state", "expected"),
    [
        (lambda env: {"b": [np.ones((1, 2)), 3], "a": {"time": env.time}}, True, [3, 1, 1, 3]),
        (lambda env: [env.time, len(env.agents[0])], True, [2, 1]),
        ({"is": "an attribute"}, True, None),
        (lambda env: None, True, None),
        (lambda env: np.zeros((560, 880, 3), np.uint8), True, None),
        (lambda env: 1 / 0, False, None),
    ],
)
def test_any_pettingzoo_state_is_read_or_omitted(state, use_state, expected):
    run_policy(vector_env := wrap_factory(replace_attribute("state", state), state=use_state))
    assert expected == (None if vector_env.view.state is None else vector_env.view.state[0, 0].tolist())


def replace_rewards(rewards):
    return replace_attribute("step", lambda env, actions: ({}, rewards, {"a": True}, {}, {}))


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (replace_attribute("state", lambda env: 1 / 0), r"env\.state: .*ZeroDivisionError"),
        (replace_attribute("state", lambda env: np.ones(env.time + 1)), r"env\.state: .*2 numbers"),
        (replace_attribute("step", lambda env, actions: ({},) * 4), r"its step\(\) must return .*info\), not 4 values"),
        (replace_rewards({"team": 1}), "'team' received a reward, and is not in possible_agents"),
        (replace_rewards({"a": None}), "the reward of 'a' must be one number"),
        (replace_rewards({"a": {"bonus": 1}}), "the reward of 'a' must be one number"),
        (replace_rewards({"a": np.nan}), "agent a, step 0: its reward is not finite"),
        (partial(Countdown, reward=np.ones(2)), "the reward of 'agent' must be one number"),
        (type("OldApi", (Countdown,), {"reset": lambda env, seed: 0}), r"its reset\(\) must return .*, not one int"),
        (partial(RandomTurns, accumulates=False), r"its rewards never reach last\(\)"),
        (partial(Countdown, 3, Box(0, 255, (1,), np.uint8), [0.9]), r"observation does not fit.*0\.9 is no uint8"),
        (partial(Countdown, 3, Box(0, 255, (1,), np.uint8), [256]), "256 is no uint8"),
        (partial(Countdown, observation=0.5), r"0\.5 is no int64"),
        (partial(Countdown, 3, Box(0, 1, (4, 4, 3)), np.zeros((3, 4, 4))), r"observation .*shape is \(3, 4, 4\)"),
    ],
)
def test_invalid_values_are_rejected_by_name(factory, message):
    with pytest.raises(ParleyError, match=message):
        run_policy(wrap_factory(factory))


def test_actions_have_the_dtype_of_their_space():
    assert run_policy(create_env("tests.foreign:Sampler", observation_kind="narrow", action_kind="narrow"))[
        "steps"
    ].all()


def test_global_generators_are_seeded():
    first, other, repeated = (run_policy(wrap_factory(GloballyRandom), seed=seed)["return"] for seed in (0, 1, 0))
    assert first.equal(repeated) and len(concatenate_trees([first, other]).unique()) == 4


def test_only_a_reset_that_a_new_instance_makes_repeatable_gets_new_instances():
    class Levels(Countdown):
        def reset(self, *, seed=None, options=None):
            self.observation += 1
            return super().reset()

    assert create_env(ENVIRONMENTS["foraging"][0], **ENVIRONMENTS["foraging"][1]).env.replaces_copies
    assert not any(wrap_factory(factory).env.replaces_copies for factory in (Levels, Countdown))


def render_after_a_step(name, render=True, **options):
    vector_env = create_vector_env(EnvParams(id=name, options=options), render=render)
    vector_env.reset(2, torch.Generator().manual_seed(0))
    view = vector_env.step(vector_env.sample_actions()).view
    return vector_env.env.render_frame(), view.observation


@pytest.mark.parametrize("name", ["aec", "cartpole", *OPENGL_ENVIRONMENTS])
def test_a_library_renders_without_a_display(name):
    if name in OPENGL_ENVIRONMENTS and not all(map(find_library, ("EGL", "GLU"))):
        pytest.skip("no EGL or GLU")
    (frame, observation), (no_frame, expected) = (
        render_after_a_step(ENVIRONMENTS[name][0], render, **ENVIRONMENTS[name][1]) for render in (True, False)
    )
    assert no_frame is None and frame.dtype == np.uint8 and frame.shape[2] == 3 and frame.std() > 0
    assert_close(observation, expected, atol=0, rtol=0)


def test_torchs_compiler_can_be_imported_after_rendering_with_opengl():
    script = """
from pipeline.config.schema import EnvParams
from pipeline.envs.registry import create_vector_env
create_vector_env(EnvParams(id="gymnasium:make", options={"id": "rware:rware-tiny-2ag-v2"}), render=True)
import torch._dynamo
"""
    run_command(ROOT, sys.executable, "-c", script)


@pytest.mark.parametrize("name", OPENGL_ENVIRONMENTS)
def test_an_environment_steps_without_frames_if_opengl_cannot_be_imported(name, monkeypatch):
    for module in ("lbforaging.foraging.rendering", "rware.rendering", "vmas.simulator.rendering"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delattr("vmas.simulator.rendering", raising=False)
    assert render_after_a_step(ENVIRONMENTS[name][0], **ENVIRONMENTS[name][1])[0] is None


@pytest.mark.parametrize(
    ("paint", "expected"),
    [
        (lambda env: np.full((1, 1, 4), env.time + 7), [[[8, 8, 8]]]),
        (lambda env: np.ones((1, 1, 3)), [[[255, 255, 255]]]),
        (lambda env: 1 / 0, None),
        (lambda env: "text", None),
    ],
)
def test_a_frame_is_converted_to_rgb_or_omitted(paint, expected):
    frame, _ = render_after_a_step("tests.foreign:call", function=partial(Painter, paint))
    assert expected == (None if frame is None else frame.tolist())


def test_all_instances_are_closed():
    gc.collect()
    initial_count = Countdown.open_count
    for is_explicit in (True, False):
        run_policy(vector_env := wrap_factory(Countdown), 5)
        assert Countdown.open_count == initial_count + 5
        if is_explicit:
            vector_env.close()
        else:
            del vector_env
        assert Countdown.open_count == initial_count


def test_a_reward_bonus_does_not_change_minigrids_success():
    create = partial(gymnasium.make, "minigrid:MiniGrid-LavaGapS5-v0", max_steps=30)
    plain, with_bonus = (
        run_policy(wrap_factory(factory), 12, policy=partial(torch.randint, 3))
        for factory in (create, lambda: PositionBonus(create()))
    )
    assert with_bonus["success"].equal(plain["return"].sign()) and (plain["steps"][plain["return"] == 0] < 30).any()


def test_minigrids_grid_is_distinguished_from_an_image():
    fields = create_env("gymnasium:make", id="minigrid:MiniGrid-DoorKey-5x5-v0").spec.fields
    assert {name: field.kind for name, field in fields.items()} == {
        "observation.direction": "category",
        "observation.image": "grid",
        "observation.mission": "text",
    }


@pytest.mark.parametrize(
    ("shape", "convert"),
    [
        ((9, 14, 3), lambda pixels: pixels),
        ((20, 24), lambda pixels: pixels[..., None]),
        ((20, 24, 12), lambda pixels: pixels),
        ((4, 20, 24), lambda pixels: np.stack(list(pixels), 2)),
        ((4, 20, 24, 3), lambda pixels: np.concatenate(list(pixels), 2)),
        ((2, 3, 20, 24), lambda pixels: np.stack([plane for frame in pixels for plane in frame], 2)),
    ],
)
def test_greyscale_and_stacked_frames_are_images(shape, convert):
    field = wrap_factory(partial(Countdown, space=Box(0, 255, shape, np.uint8))).spec.fields["observation"]
    pixels = torch.randint(256, (1, *shape))
    assert field.kind == "image" and np.array_equal(field.arrange_image(pixels)[0], convert(pixels[0].numpy()))


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("image", [(7, 7, 3), (5, 5, 12), (6, 9, 1), (3, 32, 32)]),
        ("vector", [(7, 7), (20, 24), (3, 3, 2), (4, 10, 6), (8, 2, 3), (2, 7, 7, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_box_with_three_axes_is_an_image_if_it_has_the_shape_of_one(kind, shapes, dtype):
    assert {describe_field("observation", Box(0, 30, shape, dtype)).kind for shape in shapes} == {kind}


def test_a_stored_team_keeps_the_vector_encoder_where_the_default_is_image(project):
    env = dict(zip(("id", "options"), ENVIRONMENTS["pursuit"], strict=True))
    assert create_env(env["id"], **env["options"]).spec.fields["observation"].kind == "image"
    project.configure(TINY | SMALL_SIZES, env=env | {"fields": {"observation": "vector"}})
    project.run("initialize")
    project.configure(TINY | SMALL_SIZES, env=env, rounds={"open": create_round(steps=20)})
    project.run_round("open")
    assert project.read_team("open").config.spec.fields["observation"].kind == "vector"


def test_a_team_of_one_runs_the_default_rounds(project):
    env = {"id": "gymnasium:make", "options": {"id": "CartPole-v1", "max_episode_steps": 12}}
    rounds = {name: values | {"steps": values["steps"] and 100} for name, values in SHORT_RUN["rounds"].items()}
    project.configure(SHORT_RUN, env=env, rounds=rounds, **SMALL_SIZES)
    project.repro()
    metrics = project.read_metrics("gated")
    assert metrics["return"] == metrics["steps"] > 8


def test_env_max_steps_truncates_an_environment_without_a_limit(project):
    assert not create_env("vmas:make_env", scenario="navigation").has_step_limit
    env = {"id": "tests.foreign:Shifts", "options": {"timetable": {"a": "x" * 99}}, "max_steps": 3}
    project.configure(TINY, env=env, rounds={"talk": create_round(steps=100)}, **SMALL_SIZES)
    project.repro()
    assert project.read_metrics("talk")["steps"] == 3


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            {"id": "tests.foreign:Sampler", "options": {"observation_kind": "sequence"}},
            "observation.path: this Sequence space",
        ),
        ({"id": "tests.foreign:Sampler", "options": {"observation_kind": "graph"}}, "observation: this Graph space"),
        ({"id": "tests.foreign:Sampler", "options": {"action_kind": "text"}}, "action: a Text"),
        ({"id": "tests.foreign:Sampler", "fields": {"boxx": "image"}}, "env.fields: observation.boxx is unknown"),
        ({"id": "tests.foreign:Sampler", "fields": {"box": "grid"}}, "observation.box cannot be read as grid"),
        ({"id": "tests.foreign:singleton"}, "returned the same environment twice"),
        ({"id": "tests.foreign:turn_based"}, "its agents take turns"),
        ({"id": "gymnasium:make_vec", "options": {"id": "CartPole-v1"}}, "returned a CartPoleVectorEnv"),
        ({"id": "vmas:make_env", "options": {"scenario": "navigation", "n_agent": 2}}, "'n_agent'"),
    ],
)
def test_an_unsupported_environment_is_rejected_by_name_before_training(project, env, message):
    project.configure(TINY, env=env)
    assert message in project.get_error("initialize")


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("vmas", "vmas", "vmas"),
        ("minigrid", "minigrid", "minigrid"),
        ("foraging", "lbforaging", "lbforaging"),
        ("rware", "rware", "rware"),
        ("pursuit", "pettingzoo", "sisl"),
        ("zombies", "pettingzoo", "butterfly"),
    ],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    for submodule in [key for key in sys.modules if key.startswith(f"{module}.")]:
        monkeypatch.delitem(sys.modules, submodule)
    with pytest.raises(ParleyError, match=rf"pip install .*\[{extra}\]"):
        create_env(ENVIRONMENTS[name][0], **ENVIRONMENTS[name][1])


@pytest.mark.parametrize("name", ["pettingzoo.sisl.pursuit_v0:parallel_env", "mpe2.simple_spread_v0:parallel_env"])
def test_a_missing_module_of_an_installed_package_gives_the_import_error(name):
    with pytest.raises(ParleyError, match=r"No module named '[\w.]+_v0'$"):
        create_env(name)


def test_check_reports_what_it_found(project):
    project.configure(TINY, env={"id": "speaker_listener", "options": {"max_cycles": 3}})
    output = project.run("check")
    for text in ("speaker_0", "Discrete(5)", "role: category", "steps a second", "limit of 3", "problems     none"):
        assert text in output
    project.configure(TINY, env={"id": "tests.foreign:Sampler", "options": {"seeded": False}})
    assert "the same seed gave different episodes" in project.run("check")
    project.configure(TINY, env={"id": "tests.foreign:Shifts", "options": {"timetable": {"a": "x" * 100 + "T"}}})
    assert "observation had the value 100, which is outside its space" in project.run("check")
    assert not (project.path / "data").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env": {"id": "tests.foreign:Countdown", "options": {"length": 10**6}}}, "env.max_steps: set it"),
        ({"evaluate": {"env_options": {"words": 9}}}, "evaluate.env_options changes the observations"),
        ({"evaluate": {"env_options": {"word": 9}}}, "evaluate.env_options.word is unknown"),
        ({"channel": {"range": 1.0}}, "channel.range requires"),
    ],
)
def test_check_rejects_what_a_later_stage_would(project, monkeypatch, changes, message):
    monkeypatch.setattr("pipeline.envs.vector_env.DEFAULT_EPISODE_STEPS", 10)
    project.configure(TINY, **changes)
    assert message in project.get_error("check")

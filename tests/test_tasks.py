import numpy as np
import pytest
import torch
from mpe2 import simple_reference_v3, simple_spread_v4
from torch.testing import assert_close

from pipeline.config.schema import EnvParams
from pipeline.envs.registry import create_vector_env
from pipeline.tasks import simple_reference, speaker_listener
from pipeline.tasks.navigation import Navigation
from pipeline.tasks.predator_prey import PredatorPrey
from pipeline.tasks.spread import Spread
from pipeline.tasks.traffic_junction import LEVELS, TrafficJunction, list_routes
from pipeline.trees import concatenate_trees, index_tree


def matches_reference(values, reference):
    """Return whether the mean of `values` is within four combined standard errors of `reference` (mean, error)."""
    mean, error = reference
    values = values.double()
    return abs(values.mean() - mean) <= 4 * (values.var() / len(values) + error**2).sqrt()


@pytest.mark.parametrize(
    ("options", "team_return"),
    [((5, 3, 0, 20), (-2.475, 0.005)), ((10, 5, 1, 40), (-9.142, 0.011)), ((20, 10, 1, 80), (-38.47, 0.04))],
)
def test_predator_prey_agrees_with_the_original(options, team_return):
    env = PredatorPrey(*options)
    env.reset(2000, torch.Generator().manual_seed(0))
    total = sum(env.step(torch.randint(5, (2000, env.agents))).reward.sum(1) for _ in range(env.max_steps))
    assert matches_reference(total, team_return)


def test_a_team_that_knows_where_the_prey_is_meets_the_bound():
    env = PredatorPrey()
    view = env.reset(5000, torch.Generator().manual_seed(0))
    assert (torch.cdist(view.positions.float(), view.positions.float()) == 0).sum() == 5000 * 5
    steps, done = torch.zeros(5000), torch.zeros(5000, dtype=torch.bool)
    while not done.all():
        down, right = (env.prey - env.positions).unbind(2)
        steps += ~done
        done = env.step(torch.where(down != 0, 2 * (down > 0), torch.where(right > 0, 1, 3))).done
    assert matches_reference(steps, (10.38, 0.01))


@pytest.mark.parametrize(("size", "vision"), [(5, 0), (10, 1), (6, 2)])
def test_a_predator_observes_its_cell_and_the_contents_of_the_visible_cells(size, vision):
    env = PredatorPrey(size, 6, vision)
    env.reset(30, torch.Generator().manual_seed(0))
    for _ in range(5):
        view = env.step(torch.randint(5, (30, 6))).view
    assert view.mask is None and view.state is None
    offsets = range(-vision, vision + 1)
    for observations, prey, predators in zip(view.observation, env.prey.tolist(), env.positions.tolist(), strict=True):
        for observation, (row, column) in zip(observations, predators, strict=True):
            window = [[row + down, column + right] for down in offsets for right in offsets]
            expected = [index == own for own in (row, column) for index in range(size)]
            expected += [cells.count(cell) for cells in (prey, predators) for cell in window]
            assert observation.tolist() == expected


@pytest.mark.parametrize(
    ("level", "brakes", "team_return", "success", "cars_through"),
    [
        ("easy", 0, (-23.57, 0.18), (0.278, 0.004), (6.92, 0.02)),
        ("easy", 0.5, (-202.5, 1.0), (0.008, 0.001), (3.20, 0.01)),
        ("medium", 0, (-213.4, 2.1), (0.032, 0.003), (16.96, 0.03)),
        ("medium", 0.5, (-706.5, 3.6), (0, 0.0005), (7.81, 0.03)),
        ("hard", 0, (-248.8, 4.2), (0.078, 0.006), (24.48, 0.11)),
        ("hard", 0.5, (-1061, 9), (0, 0.0005), (16.36, 0.09)),
    ],
)
def test_the_junction_agrees_with_the_original(level, brakes, team_return, success, cars_through):
    env = TrafficJunction(level)
    env.reset(1500, torch.Generator().manual_seed(0))
    for _ in range(env.max_steps):
        env.step((torch.rand(1500, env.agents) < brakes).long())
    figures = env.figures()
    assert matches_reference(figures["return"] * env.agents, team_return)
    assert matches_reference(figures["success"], success)
    assert matches_reference(figures["cars_through"], cars_through)


def test_the_junctions_routes():
    def list_lengths(level, entry):
        return sorted(map(len, list_routes(LEVELS[level], entry)))

    assert [len(TrafficJunction(level).routes) for level in LEVELS] == [2, 12, 56]
    assert list_lengths("medium", (7, 0)) == [13, 14, 15]
    assert list_lengths("hard", (0, 4)) == [9, 17, 18, 19, 20, 26, 27]
    assert list_lengths("hard", (0, 12)) == [11, 16, 17, 18, 19, 25, 26]


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("agents", [1, 3, 8])
def test_spread_equals_mpe2_step_by_step(agents, continuous):
    original, env = (
        simple_spread_v4.parallel_env(N=agents, continuous_actions=continuous),
        Spread(agents, 25, continuous),
    )
    observations, _ = original.reset(seed=agents)
    world, names = original.unwrapped.world, original.possible_agents
    view = env.start_episodes(
        *(torch.tensor(np.array([[e.state.p_pos for e in part]])) for part in (world.agents, world.landmarks))
    )
    while original.agents:
        assert_close(view.observation[0].float(), torch.tensor(np.array([observations[name] for name in names])))
        actions = torch.rand(1, agents, 5) if continuous else torch.randint(5, (1, agents))
        observations, rewards, *_ = original.step(dict(zip(names, actions[0].numpy(), strict=True)))
        view, reward, *_ = env.step(actions)
        assert reward[0].tolist() == pytest.approx([rewards[name] for name in names], abs=1e-5)
    assert agents < 8 or env.figures()["collisions"] > 0


def test_a_navigation_agent_observes_and_reaches_only_the_nearest():
    env = Navigation(agents=9)
    env.reset(1, torch.Generator().manual_seed(0))
    view = env.step(torch.rand(1, 9, 2)).view
    positions, velocities, landmarks = env.positions[0], env.velocities[0], env.landmarks[0]
    nearest = (positions - positions[0]).norm(dim=1).argsort()[1:4]
    landmark_indices = (landmarks - positions[0]).norm(dim=1).argsort()[:4]
    parts = [
        velocities[0],
        positions[nearest] - positions[0],
        velocities[nearest] - velocities[0],
        landmarks[landmark_indices] - positions[0],
    ]
    assert_close(view.observation[0, 0], torch.cat([part.flatten() for part in parts]))
    assert view.neighbours[0, 0].equal(nearest)


def test_navigation_pays_for_holding_a_landmark_alone_and_reports_the_papers_reward():
    env = Navigation(agents=4)
    landmarks = torch.tensor([[[0.0, 0], [1, 0], [0, 1], [1, 1]]])
    env.start_episodes(torch.tensor([[[0.04, 0], [-0.09, 0], [0, 1], [0, 1.05]]]), landmarks)
    reward = env.step(torch.zeros(1, 4, 2)).reward
    assert reward[0, :2].tolist() == pytest.approx([-0.3 * 0.96, -0.3 * 1.09])  # sharing a landmark pays neither
    figures = {name: figure.item() for name, figure in env.figures().items()}
    assert figures == pytest.approx({"occupied": 0.5, "collisions": 1, "return": -(0.04 + 0.09 + 0.05 + 2) / 4})
    env.start_episodes(landmarks + 0.03, landmarks)
    assert env.step(torch.zeros(1, 4, 2)).reward[0].tolist() == pytest.approx([1 - 0.3 * 0.03 * 2**0.5] * 4)


def test_navigation_pays_twice_for_holding_two_landmarks():
    env, positions = Navigation(agents=4), torch.tensor([[[0.0, 0], [1, 0], [0, 1], [1, 1]]])
    env.start_episodes(positions, torch.tensor([[[0.05, 0], [-0.05, 0], [0, 1], [1, 1]]]))
    assert env.step(torch.zeros(1, 4, 2)).reward[0, 0].item() == pytest.approx(2 - 0.3 * 0.05)


def test_navigation_observations_do_not_depend_on_distant_entities():
    env, nearest = Navigation(agents=6), torch.rand(2, 1, 4, 2)
    views = [env.start_episodes(*torch.cat([nearest, 9 + torch.rand(2, 1, 2, 2)], 2)) for _ in range(2)]
    assert views[0].observation[:, :4].equal(views[1].observation[:, :4])


def test_a_car_observes_its_route_cell_last_action_and_the_cars_on_its_cell():
    env = TrafficJunction("hard", arrival_rate=0.3)
    env.reset(4, torch.Generator().manual_seed(0))
    for _ in range(30):
        view = env.step(actions := torch.randint(2, (4, 20))).view
    assert view.alive.sum() > 40 and view.observation[..., -1].any() and view.state is None
    for index, slot in view.alive.nonzero().tolist():
        route = env.route[index, slot].item()
        cell = list(env.routes[route][env.progress[index, slot]])
        expected = [
            value == own for own, count in zip((route, *cell), (56, 18, 18), strict=True) for value in range(count)
        ]
        expected.append(actions[index, slot] * (env.age[index, slot] > 0))
        expected.append(view.positions[index][view.alive[index]].tolist().count(cell) - 1)
        assert view.observation[index, slot].tolist() == expected


TASKS = {
    "predator_prey": {"size": 4, "agents": 2, "max_steps": 8},
    "traffic_junction": {},
    "spread": {"agents": 4, "max_steps": 5},
    "navigation": {"agents": 30, "max_steps": 3},
    "secret": {},
    "box_pushing": {"size": 4, "boxes": 1, "max_steps": 8},
}


def run_autoreset(name, num_envs, step_count, stagger):
    """Return the metrics of the finished episodes, without the first of each environment if `stagger` is set."""
    vector_env, results = create_vector_env(EnvParams(id=name, options=TASKS[name])), []
    assert vector_env.has_static_shapes and not vector_env.spec.state_size
    vector_env.reset(num_envs, torch.Generator().manual_seed(num_envs), autoreset=stagger, stagger=stagger)
    for step in range(step_count * vector_env.max_steps):
        actions = torch.randint(2, (*vector_env.view.alive.shape, vector_env.spec.actions.size))
        transition = vector_env.step(actions.float())
        if step >= stagger * vector_env.max_steps and transition.finished.any():
            results.append(index_tree(transition.metrics, transition.finished))
    return concatenate_trees(results)


@pytest.mark.parametrize("name", TASKS)
def test_episodes_after_reset_envs_are_distributed_like_those_after_reset(name):
    expected, actual = run_autoreset(name, 400, 1, False), run_autoreset(name, 150, 4, True)
    for key, values in expected.items():
        assert matches_reference(actual[key], (values.double().mean(), values.double().std() / len(values) ** 0.5)), key


@pytest.mark.parametrize("name", ["predator_prey", "traffic_junction", "spread", "navigation", "box_pushing"])
def test_reset_envs_does_not_affect_other_copies(name):
    outcomes = []
    for mask in ([False, False, False], [True, False, True]):
        env = create_vector_env(EnvParams(id=name, options=TASKS[name])).env
        env.reset(3, torch.Generator().manual_seed(0))
        actions = torch.zeros(3, env.agents, *env.action_space.shape, dtype=torch.long)
        for _ in range(6):
            env.step(actions)
        env.reset_envs(torch.tensor(mask))
        outcomes.append((env.step(actions), env.figures()))
    assert_close(*(index_tree(outcome, 1) for outcome in outcomes), atol=0, rtol=0)
    assert not outcomes[0][0].view.observation[0].equal(outcomes[1][0].view.observation[0])


def test_the_muted_listener_observes_zeros():
    env = speaker_listener.create_env()
    env.reset(seed=0)
    for word in range(3):
        assert not env.step({"speaker_0": word, "listener_0": 1})[0]["listener_0"][-3:].any()


def test_simple_reference_equals_mpe2_except_that_its_agents_hear_zeros():
    muted, original = simple_reference.create_env(), simple_reference_v3.parallel_env()
    assert muted.action_space("agent_0").n == 5
    muted.reset(seed=3), original.reset(seed=3)
    while original.agents:
        actions = dict(zip(original.agents, torch.randint(50, (2,)).tolist(), strict=True))
        expected = original.step(actions)
        actual = muted.step({agent: action % 5 for agent, action in actions.items()})
        assert actual[1:4] == expected[1:4]
        for agent, observation in actual[0].items():
            assert np.array_equal(observation[:11], expected[0][agent][:11])
            assert expected[0][agent][11:].any() and not observation[11:].any()

from collections import deque
from typing import NamedTuple

import pytest
import torch

from pipeline.tasks.box_pushing import BoxPushing

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


class State(NamedTuple):
    floor: frozenset
    targets: frozenset
    boxes: frozenset
    agent: tuple


def parse_states(view):
    states = []
    for grid in view.observation[:, 0]:
        layers = (grid[..., 0] == 0, *grid.unbind(2)[1:])
        floor, targets, boxes, (agent,) = (frozenset(map(tuple, layer.nonzero().tolist())) for layer in layers)
        states.append(State(floor, targets, boxes, agent))
    return states


def apply_action(state, action):
    """Return the next state and the reward, by the literal rules of Sokoban."""
    (row, column), (down, right), reward = state.agent, MOVES[action], -0.1
    ahead, beyond = (row + down, column + right), (row + 2 * down, column + 2 * right)
    if ahead in state.boxes:
        if beyond in state.floor and beyond not in state.boxes:
            state = state._replace(agent=ahead, boxes=state.boxes - {ahead} | {beyond})
            reward += (beyond in state.targets) - (ahead in state.targets)
    elif ahead in state.floor:
        state = state._replace(agent=ahead)
    return state, reward + 10 * (state.boxes == state.targets)


def find_solution(start):
    """Return the shortest list of actions by breadth-first search, or None if there is none."""
    paths, queue = {start: []}, deque([start])
    while queue:
        if (state := queue.popleft()).boxes == state.targets:
            return paths[state]
        for action in range(len(MOVES)):
            if (successor := apply_action(state, action)[0]) not in paths:
                paths[successor] = [*paths[state], action]
                queue.append(successor)
    return None


@pytest.mark.parametrize(("size", "boxes", "walls"), [(5, 1, 3), (5, 2, 3), (4, 1, 4), (4, 5, 0)])
def test_levels_are_solvable_and_steps_equal_the_reference(size, boxes, walls):
    env, generator = BoxPushing(size, boxes, walls), torch.Generator().manual_seed(0)
    env.reset(40, generator)
    states = parse_states(env.reset_envs(torch.arange(40) % 2 == 0))
    for state in states:
        assert (len(state.floor), len(state.boxes), len(state.targets)) == (size**2 - walls, boxes, boxes)
        assert state.boxes | state.targets | {state.agent} <= state.floor and state.agent not in state.boxes
    solutions = [find_solution(state) for state in states]
    assert all(0 < len(solution) <= 4 * size for solution in solutions)

    actions = torch.randint(4, (40, 60), generator=generator)
    for index, solution in enumerate(solutions[:20]):  # the other copies act at random
        actions[index, : len(solution)] = torch.tensor(solution)
    solved = torch.zeros(40, dtype=torch.bool)
    for action in actions.T:
        outcome = env.step(action[:, None])
        states, rewards = zip(*map(apply_action, states, action.tolist()), strict=True)
        assert parse_states(outcome.view) == list(states)
        assert outcome.reward[:, 0].tolist() == pytest.approx(rewards, abs=1e-5)
        assert outcome.done.tolist() == [state.boxes == state.targets for state in states]
        assert outcome.done.equal(env.figures()["success"]) and outcome.done.equal(outcome.terminated[:, 0])
        solved |= outcome.done
    assert solved[:20].all()


def test_random_actions_make_levels_unsolvable():
    env, generator = BoxPushing(), torch.Generator().manual_seed(0)
    env.reset(50, generator)
    for _ in range(env.max_steps):
        view = env.step(torch.randint(4, (50, 1), generator=generator)).view
    assert sum(find_solution(state) is None for state in parse_states(view)) > 5


def test_a_crowded_board_is_rejected():
    with pytest.raises(ValueError, match="at most 8 for size 5; got 9"):
        BoxPushing(boxes=6)

"""Compares the predictions of imagination's environment model with the real environment."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pipeline.analysis.replay import MAX_REPLAY_STEPS
from pipeline.envs.spec import FieldSpec
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.imagination.deduplication import select_observations
from pipeline.models.team import CommunicationConfig, Team
from pipeline.runtime import create_generator, derive_seed
from pipeline.training.episodes import record_episodes
from pipeline.training.segment import Segment
from pipeline.trees import find_rows, index_tree, select_rows

MAX_DEPTH, MAX_START_ROWS = 3, 20_000
START_FRACTIONS = (0, 0.5, 0.9)  # the position of each start state in its own episode
MAX_SHOWN_NUMBERS = 8  # of a field that is not a grid


@torch.no_grad()
def measure_model_accuracy(team: Team, segment: Segment) -> list[dict[str, Any]]:
    """Return a row for each depth and metric of open-loop predictions that are given the real actions.

    The baseline predicts no change, and the mean reward.
    """
    imagination: Any = team.encoder.imagination
    rows, stride, table = find_rows(segment.active), segment.active[0].numel(), []
    rows = rows[:: 1 + len(rows) // MAX_START_ROWS]
    start = select_rows(segment.view.observation, rows, 3)
    imagined = team.encoder.tokenize_texts(start)
    for depth in range(1, MAX_DEPTH + 1):
        action, reward, terminated = select_rows((segment.action, segment.reward, segment.terminated), rows, 3)
        _, prediction = imagination.model(imagined, imagination.index_actions(action))
        metrics = [("reward", "error", _compute_rmse(prediction.reward, reward), _compute_rmse(reward.mean(), reward))]
        real = select_rows(segment.view.observation, rows + stride, 3)
        for name, field in team.config.spec.fields.items():
            if field.kind != "text" and not terminated.all():
                values = index_tree((prediction.observation[name], start[name], real[name]), ~terminated)
                metrics += [(name, *metric) for metric in _compare_field(field, *values)]
        for name, metric, model, baseline in metrics:
            table.append({"depth": depth, "of": name, "figure": metric, "model": model, "baseline": baseline})
        if not len(kept := find_rows(~terminated & segment.active.flatten()[rows + stride])):
            break
        rows, start = rows[kept] + stride, index_tree(start, kept)
        imagined = select_observations(prediction.observation, kept)
    return table


def _compare_field(field: FieldSpec, imagined: Any, start: Tensor, real: Tensor) -> Iterator[tuple[str, float, float]]:
    if not field.classes:
        yield "error", _compute_rmse(imagined, real), _compute_rmse(start, real)
        return
    layer_count = len(field.classes) if field.kind == "grid" else 1  # a cell is correct if all its ids are
    correct, unchanged = ((values == real).reshape(-1, layer_count).all(1) for values in (imagined, start))
    if not unchanged.all():
        yield "accuracy where it changes", float(correct[~unchanged].float().mean()), 0.0
    yield "accuracy", float(correct.float().mean()), float(unchanged.float().mean())


def _compute_rmse(predicted: Tensor, real: Tensor) -> float:
    return float((predicted.float() - real.float()).square().mean().sqrt())


@torch.no_grad()
def record_imagined_rollouts(team: Team, vector_env: VectorEnv, seed: int) -> list[dict[str, Any]]:
    """For a few start states, return each action's imagined rollout and the real result of the same actions."""
    imagination: Any = team.encoder.imagination
    states = []
    for index, fraction in enumerate(START_FRACTIONS):
        episode_seed, communication = derive_seed(seed, index), CommunicationConfig(team.gate)
        segment = record_episodes(team, vector_env, communication, 1, episode_seed, max_steps=MAX_REPLAY_STEPS)
        if not len(starts := segment.active[:, 0].nonzero()):
            continue
        step, agent = starts[int(fraction * len(starts))].tolist()
        observation, options = index_tree(segment.view.observation, (step, slice(1), agent)), []
        rollouts = imagination.imagine(team.encoder.tokenize_texts(observation), starts.new_zeros(1))
        for option, actions in enumerate(imagination.actions[rollouts.action[0]]):
            frames = [_create_frame(team, *index_tree(rollouts[1:], (0, option, i))) for i in range(len(actions))]
            end = next((depth for depth, frame in enumerate(frames) if frame["end"]), len(frames))
            vector_env.reset(1, create_generator(team.device, episode_seed, "env"))  # an Env cannot be copied
            real = list(_apply_actions(team, vector_env, segment.action[:-1], step, agent, actions))
            options.append({"actions": actions.tolist(), "imagined": frames[: end + 1], "real": real})
        start = _create_frame(team, index_tree(observation, 0), 0, 0)["fields"]
        states.append({"step": step, "agent": vector_env.roster.agents[agent], "start": start, "options": options})
    return states


def _apply_actions(
    team: Team, vector_env: VectorEnv, recorded: Tensor, step: int, agent: int, actions: Tensor
) -> Iterator[dict[str, Any]]:
    """Repeat the `recorded` actions, with those of `agent` replaced from `step` on. Stop at a masked action."""
    for joint_action in recorded[:step]:
        vector_env.step(joint_action)
    for depth, action in enumerate(actions):
        view, joint_action = vector_env.view, recorded[min(step + depth, len(recorded) - 1)].clone()
        joint_action[0, agent] = action
        masks = [] if view.mask is None else view.mask[0].split(list(team.config.spec.actions.branches), 1)
        choices = zip(masks, joint_action[0].long().split(1, 1), strict=False)
        if not view.alive[0, agent] or not all(mask.gather(1, i)[view.alive[0]].all() for mask, i in choices):
            return
        view, reward, terminated, *_ = vector_env.step(joint_action)
        yield _create_frame(team, *index_tree((view.observation, reward, terminated), (0, agent)))
        if terminated[0, agent]:
            return


def _create_frame(team: Team, fields: dict[str, Tensor], reward: Any, end: Any) -> dict[str, Any]:
    """Keep grids as `[rows][columns][layers]` and the first numbers of vectors. Texts and images are omitted."""
    shown, is_end = {}, float(end) > 0.5
    for name, field in team.config.spec.fields.items():
        if field.kind == "grid":
            shown[name] = torch.atleast_3d(fields[name]).tolist()
        elif field.kind in ("vector", "category"):
            shown[name] = fields[name].flatten()[:MAX_SHOWN_NUMBERS].double().round(decimals=1).tolist()
    return {"fields": {} if is_end else shown, "reward": round(float(reward), 2), "end": is_end}

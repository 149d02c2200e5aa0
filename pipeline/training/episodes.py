"""Whole episodes, one in each environment: for stored rollouts, validation and evaluation."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.communication import gates
from pipeline.envs.contract import View
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import Carry, CommunicationConfig, Team, TeamInputs, TeamOutput
from pipeline.runtime import create_generator, derive_seed, uniform
from pipeline.training.collector import Collector, Step, create_rollout
from pipeline.training.segment import Segment
from pipeline.trees import concatenate_trees, index_tree, select_rows, tree_map

MAX_BYTES = 2**27  # about the most that one batch of episodes holds
HIDDEN_SIZES = 8  # a step holds about this many times `team.width` numbers for each agent
COMPACTION_SHARE = 0.9  # of the computed environments: if fewer are running, the finished ones are removed


class EpisodeStep(NamedTuple):
    """One step of E episodes. The tensors of `view` and `output` are `[1, E, A, ...]`."""

    step: int
    episode: Tensor
    """`[E]`: the index of each episode."""
    view: View
    output: TeamOutput


StepCallback = Callable[[EpisodeStep], None]


def compute_episode_batch_size(team: Team, vector_env: VectorEnv, stored_steps: int = 1) -> int:
    """Return how many episodes fit in memory together, if `stored_steps` steps of each are kept."""
    agent_count = vector_env.env.agents
    row_size = vector_env.spec.row_size + HIDDEN_SIZES * team.config.team.width + 2 * agent_count
    size = max(1, MAX_BYTES // (4 * agent_count * stored_steps * row_size))
    return min(size, vector_env.env.most_copies or size)


def run_episodes(
    team: Team,
    vector_env: VectorEnv,
    communication: CommunicationConfig,
    episode_count: int,
    seed: int,
    *,
    greedy: bool = False,
    keep_memory: bool = False,
    on_step: StepCallback | None = None,
) -> dict[str, Tensor]:
    """Return the metrics of each episode. No step is stored, so memory does not depend on the episode length.

    With `keep_memory`, the agents start each episode with the state in which they ended another one.
    """
    batches = torch.arange(episode_count, device=team.device).split(compute_episode_batch_size(team, vector_env))
    results = []
    for index, episodes in enumerate(batches):
        batch_seed, carry = derive_seed(seed, index), None
        if keep_memory:
            collector = Collector(team, vector_env, len(episodes), autoreset=False)
            carry = _run_previous_episodes(collector, communication, derive_seed(batch_seed, "previous"), greedy)
        results.append(_run_batch(team, vector_env, communication, episodes, batch_seed, greedy, on_step, carry))
    return concatenate_trees(results)


@torch.no_grad()
def _run_batch(
    team: Team,
    vector_env: VectorEnv,
    communication: CommunicationConfig,
    episodes: Tensor,
    seed: int,
    greedy: bool,
    on_step: StepCallback | None,
    carry: Carry | None,
) -> dict[str, Tensor]:
    """The team computes only the environments that have not finished.

    Gate and action noise are drawn for all environments, so that no episode's noise depends on another's length.
    """
    generators = {name: create_generator(team.device, seed, name) for name in ("env", "action", "link", "gate")}
    alive = vector_env.reset(len(episodes), generators["env"]).alive
    carry, continues = (carry, alive) if carry else (team.create_carry(*alive.shape), torch.zeros_like(alive))
    rows, metrics = torch.arange(len(episodes), device=team.device), dict[str, Tensor]()
    actions = torch.zeros(*alive.shape, vector_env.spec.actions.size, device=team.device)
    total = peak = torch.zeros(len(episodes), device=team.device)

    def apply_gate(predict_gain: gates.PredictGain, noise: Tensor) -> Tensor:
        return communication.gate(predict_gain, uniform(generators["gate"], *alive.shape)[None, rows])

    paired = communication if communication.gate is gates.never else communication._replace(gate=apply_gate)
    for step in count():
        if not (running_count := int((~vector_env.done).sum())):
            break
        if running_count < COMPACTION_SHARE * len(rows):
            kept = vector_env.done[rows].byte().argsort(stable=True)[:running_count]
            rows, carry, continues = select_rows((rows, carry, continues), kept, 1)
        view = index_tree(select_rows(vector_env.view, rows, 1), None)
        output, carry = team(TeamInputs(view, continues[None]), carry, paired, generators["link"])
        distribution = team.action_head(output.features, view.mask)
        if greedy:
            action = distribution.compute_mode()
        else:
            action = distribution.sample(team.action_head.draw_noise(generators["action"], 1, *alive.shape)[:, rows])
        if on_step:
            on_step(EpisodeStep(step, episodes[rows], view, output))
        actions = actions.index_copy(0, rows, action[0].to(actions.dtype))
        transition = vector_env.step(actions)
        continues = view.alive[0] & ~transition.terminated[rows]
        messages = torch.zeros_like(total).index_copy(0, rows, output.traffic.message_count[0].sum(1).float())
        total, peak = total + messages, peak.maximum(messages)
        for name, values in transition.metrics.items():
            metrics[name] = torch.where(transition.finished, values, metrics.get(name, values))
    return metrics | {"messages": total, "peak_messages": peak}


def _run_previous_episodes(collector: Collector, communication: CommunicationConfig, seed: int, greedy: bool) -> Carry:
    """Return the carry of each environment after the last step of an episode that is not evaluated."""
    collector.reset(seed)
    carry = collector.carry
    while (running := ~collector.vector_env.done).any():
        collector.run_step(communication, greedy)
        carry = _select_envs(running, collector.carry, carry)
    return carry


def _select_envs(mask: Tensor, carry: Carry, other: Carry) -> Carry:
    """Return `carry` in the environments of `mask` `[E]`, and `other` elsewhere."""
    return tree_map(lambda own, rest: own.where(mask.view(-1, *[1] * (own.ndim - 1)), rest), carry, other)


def record_episodes(
    team: Team,
    vector_env: VectorEnv,
    communication: CommunicationConfig,
    episode_count: int,
    seed: int,
    *,
    greedy: bool = False,
    max_steps: int | None = None,
) -> Segment:
    collector = Collector(team, vector_env, episode_count, autoreset=False)
    steps: list[Step] = []
    collector.reset(seed)
    carry = collector.carry
    while not vector_env.done.all() and len(steps) != max_steps:
        steps.append(collector.run_step(communication, greedy)[0])
    steps.append(collector.compute_step(communication, greedy)[0])
    return create_rollout(team, steps, carry, {}).segment

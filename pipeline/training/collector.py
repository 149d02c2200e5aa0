"""Steps a team in its environments, and records fixed-length segments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.communication import gates
from pipeline.config.schema import DEFAULT_NUM_ENVS, TrainParams
from pipeline.envs.vector_env import Transition, VectorEnv
from pipeline.models.initiator import Feedback
from pipeline.models.team import Carry, CommunicationConfig, Team, TeamInputs, TeamOutput
from pipeline.runtime import derive_seed
from pipeline.training.segment import Segment
from pipeline.trees import concatenate_trees, index_tree

MAX_AGENTS_PER_STEP, MAX_NUMBERS_PER_STEP = 2560, 2**22  # over all environments, unless train.num_envs is set


class Rollout(NamedTuple):
    """A segment, with what the team computed on it. Tensors are `[T + 1, E, A, ...]`."""

    segment: Segment
    feedback: Feedback
    observation: Tensor
    features: Tensor
    carry: Carry
    """At the first row. For whole episodes, also at each multiple of the segment length, concatenated along E."""
    totals: dict[str, Tensor]
    """`env_steps`, the count of finished `episodes`, and the sum of each of their metrics."""

    @property
    def inputs(self) -> TeamInputs:
        """What the team needs to repeat the forward pass, with the same traffic."""
        return TeamInputs(self.segment.view, self.segment.continues, self.segment.traffic, self.feedback)


class Step(NamedTuple):
    """One row of a `Rollout`, `[1, E, A, ...]`."""

    segment: Segment
    feedback: Feedback
    observation: Tensor
    features: Tensor


def compute_num_envs(params: TrainParams, vector_env: VectorEnv) -> int:
    max_agents = min(MAX_AGENTS_PER_STEP, MAX_NUMBERS_PER_STEP // vector_env.spec.row_size)
    return params.num_envs or min(DEFAULT_NUM_ENVS, max(params.minibatches, max_agents // vector_env.env.agents))


def compute_batch_steps(params: TrainParams, vector_env: VectorEnv) -> int:
    return compute_num_envs(params, vector_env) * params.segment_length


def split_envs(num_envs: int, process_count: int) -> list[int]:
    return [len(range(index, num_envs, process_count)) for index in range(min(process_count, num_envs))]


def sum_totals(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Add the `totals` of several rollouts. A metric may be missing where no episode finished."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: torch.stack([part[name] for part in parts if name in part]).sum() for name in names}


def create_training_communication(team: Team) -> CommunicationConfig:
    """The team's gate, with the variation that training needs."""
    # The message count of groups is concave in the rate, so a varied rate would miss the budget of the team's own gate.
    if team.config.gate == "random" and team.config.channel.protocol == "broadcast":
        return CommunicationConfig(gates.create_varied_gate(team.send_rate))
    if team.initiator is not None:
        return CommunicationConfig(gates.add_exploration(team.gate, team.exploration, team.send_rate))
    return CommunicationConfig(team.gate)


@torch.no_grad()
def create_rollout(team: Team, steps: list[Step], carry: Carry, totals: dict[str, Tensor]) -> Rollout:
    """Concatenate the rows, and add the critic's values."""
    segment, feedback, observation, features = concatenate_trees(steps)
    values = team.compute_values(features, observation, TeamInputs(segment.view, segment.continues))
    segment = segment._replace(value=team.critic.returns.denormalize(values))
    return Rollout(segment, feedback, observation, features, carry, totals)


class Collector:
    """Environments, actions and communication have separate generators, so a gate changes no other random draw."""

    def __init__(self, team: Team, vector_env: VectorEnv, num_envs: int, *, autoreset: bool) -> None:
        self.team, self.vector_env, self.num_envs, self.autoreset = team, vector_env, num_envs, autoreset
        self.generators = {purpose: torch.Generator(team.device) for purpose in ("env", "action", "link")}

    def reset(self, seed: int, *, stagger: bool = False) -> None:
        for purpose, generator in self.generators.items():
            generator.manual_seed(derive_seed(seed, purpose))
        view = self.vector_env.reset(self.num_envs, self.generators["env"], autoreset=self.autoreset, stagger=stagger)
        self.carry, self.continues = self.team.create_carry(*view.alive.shape), torch.zeros_like(view.alive)

    @torch.no_grad()
    def collect_segment(self, length: int) -> Rollout:
        """Run `length` steps under the training gate. The environments continue from where they were."""
        communication, carry = create_training_communication(self.team), self.carry
        steps, transitions = [], []
        for _ in range(length):
            step, _, transition = self.run_step(communication)
            steps.append(step)
            transitions.append(transition)
        steps.append(self.compute_step(communication)[0])

        finished = torch.stack([transition.finished for transition in transitions])
        env_steps = torch.stack([transition.running for transition in transitions]).sum()
        totals, zeros = {"env_steps": env_steps, "episodes": finished.sum()}, torch.zeros_like(finished[0]).float()
        for name in dict.fromkeys(name for transition in transitions for name in transition.metrics):
            values = torch.stack([transition.metrics.get(name, zeros) for transition in transitions])
            totals[name] = torch.where(finished, values, 0).sum()
        return create_rollout(self.team, steps, carry, totals)

    def run_step(self, communication: CommunicationConfig, greedy: bool = False) -> tuple[Step, TeamOutput, Transition]:
        step, output, self.carry = self.compute_step(communication, greedy)
        transition = self.vector_env.step(step.segment.action[0])
        self.continues = step.segment.view.alive[0] & ~transition.terminated
        outcome = {name: getattr(transition, name)[None] for name in ("reward", "terminated", "truncated")}
        return step._replace(segment=step.segment._replace(**outcome)), output, transition

    @torch.no_grad()
    def compute_step(self, communication: CommunicationConfig, greedy: bool = False) -> tuple[Step, TeamOutput, Carry]:
        """Choose actions for the current view, without applying them."""
        view, continues = index_tree((self.vector_env.view, self.continues), None)
        output, carry = self.team(TeamInputs(view, continues), self.carry, communication, self.generators["link"])
        distribution = self.team.action_head(output.features, view.mask)
        if greedy:
            action = distribution.compute_mode()
        else:
            action = distribution.sample(self.team.action_head.draw_noise(self.generators["action"], *continues.shape))
        log_prob, false = distribution.compute_log_prob(action), torch.zeros_like(continues)
        segment = Segment(view, continues, output.traffic, action, false.float(), false, false, log_prob, None)
        return Step(segment, output.feedback, output.observation, output.features), output, carry

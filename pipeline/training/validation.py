"""Paired tests on validation episodes, which neither the weight updates nor the evaluation use."""

import torch
from torch import Tensor

from pipeline.communication import gates
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import CommunicationConfig, Team
from pipeline.runtime import derive_seed
from pipeline.training.episodes import run_episodes

BATCH_EPISODES, MAX_BATCHES = 64, 16
PROBE_EPISODES, MIN_EPISODES, MAX_EPISODES = 8, 32, 4000
STANDARD_ERRORS, EARLY_STANDARD_ERRORS = 2, 3  # each early test is another chance of a false positive
GAP_SHARE = 0.02  # of the gap between always sending and muted: a loss that does not count
MAX_NOISE_SHARE = 0.25  # of that gap: a loss that counts, however noisy the scores are


class Validator:
    """Runs seeded episodes, and counts their environment steps."""

    def __init__(self, vector_env: VectorEnv, seed: int) -> None:
        self.vector_env, self.seed, self.step_count = vector_env, seed, 0

    def measure_scores(self, team: Team, gate: gates.Gate, episode_count: int, purpose: int | str) -> Tensor:
        """Return the score of each episode, negated if lower is better. Equal `purpose`s give the same episodes."""
        seed, env = derive_seed(self.seed, purpose), self.vector_env.env
        metrics = run_episodes(team, self.vector_env, CommunicationConfig(gate), episode_count, seed)
        self.step_count += int(metrics["steps"].sum())
        return metrics[env.score].double() * (-1 if env.lower_is_better else 1)


def compute_difference(first: Tensor, second: Tensor) -> tuple[float, float]:
    """Return the mean of `first` − `second`, and its standard error."""
    differences = first - second
    return float(differences.mean()), float(differences.std()) / len(differences) ** 0.5


def validate_communication(team: Team, vector_env: VectorEnv, max_steps: int, seed: int) -> tuple[bool, int]:
    """Return whether always sending scores clearly better than muted, and the environment steps that took."""
    validator, sending, muted = Validator(vector_env, seed), [], []
    for index in range(MAX_BATCHES):
        sending.append(validator.measure_scores(team, gates.always, BATCH_EPISODES, index))
        muted.append(validator.measure_scores(team, gates.never, BATCH_EPISODES, index))
        gap, error = compute_difference(torch.cat(sending), torch.cat(muted))
        if gap > EARLY_STANDARD_ERRORS * error or validator.step_count >= max_steps:
            break
    return gap > STANDARD_ERRORS * error, validator.step_count


class ScoreTest(Validator):
    """Compares gates with `start_team` always sending, on the same episodes of about `run_steps` steps in all."""

    def __init__(self, start_team: Team, vector_env: VectorEnv, run_steps: int, seed: int) -> None:
        super().__init__(vector_env, seed)
        self.measure_scores(start_team, gates.always, PROBE_EPISODES, "length")
        episode_steps = self.step_count / PROBE_EPISODES
        self.episode_count = min(max(int(run_steps / episode_steps), MIN_EPISODES), MAX_EPISODES)
        self.run_steps = int(self.episode_count * episode_steps)
        self.start_scores = self.run_gate(start_team, gates.always)
        self.gap = max(0.0, float((self.start_scores - self.run_gate(start_team, gates.never)).mean()))

    def run_gate(self, team: Team, gate: gates.Gate) -> Tensor:
        return self.measure_scores(team, gate, self.episode_count, "budget")

    def keeps_start_score(self, scores: Tensor, allowance: float = 0) -> bool:
        """Whether `scores` plus `allowance` are within noise of the start team's, or within `GAP_SHARE` of its gap."""
        is_close = float((self.start_scores - scores).mean()) <= GAP_SHARE * self.gap + allowance
        return is_close or self.is_within_noise(scores + allowance, self.start_scores)

    def compute_clear_improvement(self, scores: Tensor) -> float:
        """Return the lower confidence bound of the mean of `scores` minus that of the start team."""
        improvement, error = compute_difference(scores, self.start_scores)
        return improvement - STANDARD_ERRORS * error

    def is_within_noise(self, scores: Tensor, reference: Tensor) -> bool:
        loss, error = compute_difference(reference, scores)
        return loss <= min(STANDARD_ERRORS * error, MAX_NOISE_SHARE * self.gap)

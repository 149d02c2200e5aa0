"""Keeps communication to a round's budget, or finds the budget."""

import math
from functools import cache

import torch
from torch import Tensor

from pipeline.communication import gates
from pipeline.models.team import Team
from pipeline.training.collector import Rollout
from pipeline.training.unroll import predict_gains
from pipeline.training.validation import ScoreTest

INITIAL_RATE = 0.7  # from which a learned gate's rate anneals to the budget
ANNEAL_SHARE = 0.4  # of the round
EXPLORATION = 0.15
SETTLING_SHARE = 0.15  # at the end of the round, in which exploration stops and the threshold is averaged
CONTROL_RATE = 0.3
MAX_OVERSHOOT = 1.25  # of the final send rate
TIE_MARGIN = 1e-3  # of the largest gain: above the rounding errors between equal inputs

SEARCH_SHARE = 0.7  # of the round, after which `budget: auto` keeps the last rate that passed
SEARCH_INTERVAL = 0.05  # the share of the round that trains between two validations
TRAINING_STEPS_PER_VALIDATION_STEP = 2  # at least, which lengthens that interval for long episodes
ADAPTATION_SHARE = 0.05  # of the gap to muted: the least that a team is expected to regain over a whole round
FINAL_FACTORS = (1, 0.85, 0.7, 0.5, 0.25, 0.05)  # of the trained threshold: the candidates of the last validation


class SendRateController:
    """Steers `team.send_rate` until the transmitted messages meet the budget, whatever a decision to send costs.

    Its tensors change in place, so that a CUDA graph reads them at each replay.
    """

    def __init__(self, team: Team, budget: float) -> None:
        initial_rate = max(budget, INITIAL_RATE) if team.config.gate == "threshold" else budget
        self.team, self.progress = team, torch.zeros((), device=team.device)
        self.initial_rate, self.target_rate, self.budget = (
            torch.full((), float(rate), device=team.device) for rate in (initial_rate, initial_rate, budget)
        )
        self.state = [self.initial_rate, self.target_rate, self.budget]
        team.send_rate.fill_(initial_rate)
        team.exploration.fill_(EXPLORATION)

    def is_validation_due(self, progress: float) -> bool:
        return False

    def validate_gate(self, completed_steps: int, total_steps: int) -> int:
        """Adjust the gate on validation episodes, and return the environment steps that took."""
        return 0

    @torch.no_grad()
    def update_gate(self, message_rate: Tensor, gains: Tensor | None) -> None:
        """Set the threshold to the quantile of `gains` that matches the send rate, but never below 0."""
        team, unsettled = self.team, ((1 - self.progress) / SETTLING_SHARE).clamp(max=1)
        team.exploration.copy_(EXPLORATION * (2 * unsettled - 1).clamp(min=0))
        if team.config.gate == "sampled":
            team.threshold.zero_()
        if team.config.gate not in ("random", "threshold"):
            return
        step_size = unsettled.clamp(min=0.2)
        annealed = self.initial_rate * (self.budget / self.initial_rate) ** (self.progress / ANNEAL_SHARE).clamp(max=1)
        correction = (self.target_rate / message_rate).clamp(0.5, 2) ** (CONTROL_RATE * step_size.square())
        team.send_rate.mul_(correction * annealed / self.target_rate).clamp_(max=1)
        self.target_rate.copy_(annealed)
        if gains is not None:
            team.threshold.copy_(team.threshold.clamp(min=0).lerp(self._compute_quantile(gains), step_size))

    def finalize_gate(self, last_rollout: Rollout | None) -> int:
        """Set the threshold after the last update, and return the environment steps that took.

        With discrete observations, many gains are equal, and the trained threshold ends on either side of such a value.
        It is raised if the gate would far exceed its send rate on `last_rollout`.
        """
        team = self.team
        if last_rollout and team.config.gate == "threshold":
            gains = predict_gains(team, last_rollout)
            if (gains > team.threshold).float().mean() > MAX_OVERSHOOT * team.send_rate:
                team.threshold.copy_(self._compute_quantile(gains) + TIE_MARGIN * gains.max())
        return 0

    def _compute_quantile(self, gains: Tensor) -> Tensor:
        index = ((gains > -torch.inf).sum() * self.team.send_rate).long().clamp(max=len(gains) - 1)
        return gains.sort(descending=True).values.gather(0, index[None])[0].clamp(min=0)


class BudgetSearch(SendRateController):
    """`budget: auto`: a staircase that lowers the send rate while it keeps the validation score, and else raises it.

    A team in training scores less than it will at the end, since its actions and weights are noisy, and since it has
    not adapted to its rate. The staircase allows for that cost, in proportion to the rest of the round. The first
    validation measures it, with the team always sending. The last one allows nothing.

    Where packets collide, a lower rate can score better than always sending. The staircase keeps that improvement too.
    """

    def __init__(self, team: Team, test: ScoreTest) -> None:
        super().__init__(team, INITIAL_RATE)
        self.test = test
        state = [torch.full((), value, device=team.device) for value in (SEARCH_INTERVAL, math.nan, math.nan, 0.0, 0.0)]
        self.next_progress, self.training_cost, self.passed_rate, self.failure_count, self.improvement = state
        self.state += state

    def is_validation_due(self, progress: float) -> bool:
        return progress >= float(self.next_progress)

    def validate_gate(self, completed_steps: int, total_steps: int) -> int:
        previous_count, progress = self.test.step_count, completed_steps / total_steps
        self._step_budget(progress)
        step_count = self.test.step_count - previous_count
        share = step_count / total_steps
        self.next_progress.fill_(progress + share + max(SEARCH_INTERVAL, TRAINING_STEPS_PER_VALIDATION_STEP * share))
        if self.next_progress > SEARCH_SHARE:
            self.next_progress.fill_(math.inf)
            self._set_budget(float(self.passed_rate.nan_to_num(float(self.budget))))
        return step_count

    def finalize_gate(self, last_rollout: Rollout | None) -> int:
        """Set the first threshold that keeps the score: an infinite one, the trained one, or a lower one.

        If no threshold gives the start team's score, it suffices to be within noise of the best that the team has.
        """
        team, test, trained, previous_count = self.team, self.test, float(self.team.threshold), self.test.step_count
        run_threshold = cache(lambda threshold: test.run_gate(team, gates.create_threshold_gate(threshold)))
        best = max(run_threshold(trained), run_threshold(-math.inf), key=Tensor.mean)
        for threshold in (math.inf, *(trained * factor for factor in FINAL_FACTORS), -math.inf):
            scores = run_threshold(threshold)
            if test.keeps_start_score(scores) or test.is_within_noise(scores, best):
                break
        team.threshold.fill_(threshold)
        return test.step_count - previous_count

    def _step_budget(self, progress: float) -> None:
        """Halve or double the budget. The steps shrink with each failure."""
        team, test = self.team, self.test
        if self.training_cost.isnan():
            loss = float((test.start_scores - test.run_gate(team, gates.always)).mean())
            self.training_cost.fill_(max(loss / (1 - progress), ADAPTATION_SHARE * test.gap))
        scores = test.run_gate(team, team.gate)
        allowance = float(self.training_cost) * (1 - progress) - float(self.improvement)
        self.improvement.clamp_(min=test.compute_clear_improvement(scores))
        if passes := test.keeps_start_score(scores, allowance):
            self.passed_rate.copy_(self.budget)
        else:
            self.failure_count += 1
        factor = 2 ** (1 + float(self.failure_count)) ** -0.5
        self._set_budget(float(self.budget) / factor if passes else min(1, float(self.budget) * factor))

    def _set_budget(self, budget: float) -> None:
        self.team.send_rate.mul_(budget / self.target_rate).clamp_(max=1)
        for rate in (self.initial_rate, self.target_rate, self.budget):
            rate.fill_(budget)

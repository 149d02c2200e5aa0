"""`budget: auto` finds the lowest send rate that keeps the score, and a numeric budget is kept."""

from copy import deepcopy

import pytest
import torch

from pipeline.communication import gates
from pipeline.config.schema import AdvantageParams, TrainParams
from pipeline.models.team import CommunicationConfig
from pipeline.tasks.secret import Secret
from pipeline.training.advantages import estimate_targets
from pipeline.training.budget import BudgetSearch
from pipeline.training.episodes import record_episodes
from pipeline.training.trainer import Trainer, TrainingData
from pipeline.training.unroll import predict_gains, replay_segment
from pipeline.training.validation import ScoreTest
from tests.helpers import TINY, create_env, create_new_team, create_round, create_trainer, measure_return, train_team


class RareWord(Secret):
    """Only agent 0 ever sees a word, at a fifth of the steps, and only a word earns a reward."""

    def __init__(self):
        super().__init__(chance=0.2, max_steps=3)

    def step(self, actions):
        has_word = self.word < self.words
        outcome = super().step(actions)
        return outcome._replace(reward=outcome.reward * has_word)

    def _sample_word(self):
        super()._sample_word()
        self.holder = torch.zeros_like(self.holder)


class SharedWord(Secret):
    """All agents see the word, so messages only repeat it."""

    def _create_view(self):
        view = super()._create_view()
        return view._replace(observation=view.observation.amax(1, keepdim=True).expand_as(view.observation))


def search_budget(team, vector_env, steps=12_000):
    team = deepcopy(team)
    team.set_gate("threshold", gain="regret")
    test = ScoreTest(team, vector_env, steps // 40, 0)
    Trainer(team, vector_env, TrainParams(**TINY["train"]), AdvantageParams(), test, 0).run(TrainingData(steps))
    return team


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("budget", "is_raised"), [(0.5, True), (0.9, False)])
def test_equal_gains_do_not_carry_a_gate_far_above_its_budget(budget, is_raised, is_stored):
    """Five sixths of the agents observe nothing, so they have one gain, and training leaves the threshold below it."""
    vector_env = create_env("secret", max_steps=1)
    team = create_new_team(vector_env)
    trainer = create_trainer(team, vector_env, "threshold", budget, num_envs=64, segment_length=4)
    predict_gain = team.predict_gain

    def predict_positive_gain(*inputs):
        output = predict_gain(*inputs)
        return output._replace(gain=output.gain.exp())

    def reset_gate(iteration, metrics):
        team.threshold.zero_()
        team.send_rate.fill_(budget)

    team.predict_gain = predict_positive_gain
    stored = record_episodes(team, vector_env, CommunicationConfig(gates.always), 256, 0)
    batches = [(stored, estimate_targets(stored, AdvantageParams()))]
    trainer.run(TrainingData(0, batches.copy, [256]) if is_stored else TrainingData(256), [reset_gate])
    sent = record_episodes(team, vector_env, CommunicationConfig(team.gate), 300, 1).traffic.sent[:-1]
    assert sent.float().mean() < 0.25 if is_raised else sent.all()


def test_gains_of_replayed_episodes_equal_those_computed_step_by_step():
    """The episodes are longer than a segment, so the rollout holds several carries for each."""
    vector_env = create_env("secret", max_steps=5)
    team, gains = create_new_team(vector_env, gate="threshold", gain="regret"), []
    communication = CommunicationConfig(gates.create_random_gate(0.5))
    segment = record_episodes(team, vector_env, communication, 4, 0)

    def record_gain(output, view):
        gains.append(team.predict_gain(output.thought, output.message, output.feedback).gain)

    rollout = replay_segment(team, segment, communication, torch.Generator(), segment_length=2, on_step=record_gain)
    torch.testing.assert_close(predict_gains(team, rollout), torch.cat(gains)[segment.active])


def test_sparse_rewards_and_one_speaker_give_about_the_necessary_rate():
    vector_env = create_env(f"{__name__}:RareWord")
    start_team = train_team(create_new_team(vector_env), vector_env, 12_000, "random", 0.7)
    team = search_budget(start_team, vector_env, 20_000)
    segment = record_episodes(team, vector_env, CommunicationConfig(team.gate), 300, 1)
    speaker_rate, *listener_rates = segment.traffic.sent[:-1].float().mean((0, 1))
    assert 0.15 < speaker_rate < 0.35 and max(listener_rates) < 0.05
    score = measure_return(team, vector_env)
    assert score > 0.93 * measure_return(start_team, vector_env, gates.always)
    assert measure_return(team, vector_env, gates.never) < 0.7 * score


def test_search_ends_in_silence_where_the_team_can_learn_to_do_without_messages(project, monkeypatch):
    monkeypatch.setattr("pipeline.stages._initiator.validate_communication", lambda *_: (True, 0))
    rounds = {"open": create_round(steps=2500), "gated": create_round("open", "learned", 5000, "auto")}
    project.configure(TINY, env={"id": f"{__name__}:SharedWord"}, rounds=rounds)
    project.run_all_rounds()
    metrics = project.read_metrics("gated")
    assert metrics["return"] > 3.9 and metrics["message_rate"] == 0
    assert project.read_team("gated").config.gate == "never"
    assert metrics["training_steps"] <= project.read_metrics("open")["training_steps"] + 5000 + 3 * 256


@pytest.mark.parametrize(
    ("round_", "message"),
    [
        (create_round(budget="auto"), "budget: auto requires gate: learned"),
        (create_round("open", "learned", 0, "auto"), "budget: auto requires steps above 0"),
        (create_round("open", "learned", 9, "atuo"), "budget: should be a number from 0 to 1, or auto, not 'atuo'"),
    ],
)
def test_auto_is_refused_where_it_cannot_be_searched(project, round_, message):
    project.configure(TINY, rounds={"open": create_round(), "next": round_})
    assert f"rounds.next.{message}" in project.get_error("validate")


@pytest.mark.parametrize(("improvement", "low", "high"), [(0, 0.05, 0.1), (0.5, 0.15, 0.3)])
def test_staircase_settles_at_the_lowest_rate_that_keeps_the_best_score(monkeypatch, improvement, low, high):
    """The score is the start team's down to a rate of 0.05. With collisions, it is better from 0.4 down to 0.15."""
    vector_env = create_env("secret")
    team = create_new_team(vector_env, gate="threshold", gain="regret")
    test = ScoreTest(team, vector_env, 100, 0)
    test.start_scores, test.gap, search = torch.ones(4), 1.0, BudgetSearch(team, test)

    def run_gate(*_):
        rate = float(search.budget)
        return torch.ones(4) * ((rate >= 0.05) + improvement * (0.15 <= rate <= 0.4))

    monkeypatch.setattr(test, "run_gate", run_gate)
    for step in range(100):
        if search.is_validation_due(step / 100):
            search.validate_gate(step, 100)
    assert low <= search.budget < high

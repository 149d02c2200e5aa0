"""Weight updates, optimizers, and the trainer's schedule."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

from pipeline.config.schema import AdvantageParams, EarlyStopParams, TrainParams
from pipeline.errors import ParleyError
from pipeline.models.normalizer import PopArt
from pipeline.training import hardware
from pipeline.training import learner as learner_module
from pipeline.training import trainer as trainer_module
from pipeline.training.advantages import compute_targets
from pipeline.training.callbacks import EarlyStopping
from pipeline.training.initiator_targets import RegretLabeler
from pipeline.training.learner import Learner
from pipeline.training.optimizers import Muon, create_optimizers
from pipeline.training.trainer import TrainingData
from pipeline.training.unroll import replay_segment
from tests.helpers import CPU, create_env, create_segment, create_team, create_trainer, run_iterations
from tests.test_collector import LIVES, TEAMS, TOLERANCE, create_collector

VALUE_HEADS = {"critic", "baseline_head"}


def create_batch(team, vector_env, segment_length=None, **arguments):
    """Return a rollout of whole episodes, and its targets."""
    segment = create_segment(team, vector_env, **arguments)
    rollout = replay_segment(team, segment, None, None, segment_length=segment_length)
    return rollout, compute_targets(segment, segment.log_prob, segment.value, AdvantageParams())


def list_updated_modules(team, rollout, targets, labeler=None, **train):
    previous = {name: weight.clone() for name, weight in team.named_parameters()}
    Learner(team, TrainParams(**train), labeler).update_weights(rollout, targets)
    return {name.split(".")[0] for name, weight in team.named_parameters() if not weight.equal(previous[name])}


@pytest.mark.parametrize(("gate", "excluded"), [("random", set()), ("threshold", {"teammate_head"})])
def test_update_trains_every_module(gate, excluded):
    vector_env = create_env("spread", max_steps=3)
    team, labeler = create_team(vector_env), None
    team.set_gate(gate, gain="regret" if gate == "threshold" else None)
    if team.initiator:
        labeler = RegretLabeler(team)
        labeler.reset(0, 6, 3)
    expected = {name.split(".")[0] for name, _ in team.named_parameters()} - excluded
    assert list_updated_modules(team, *create_batch(team, vector_env), labeler) == expected


@pytest.mark.parametrize(("reward", "loss", "expected"), [(0, "ppo", True), (1, "ppo", False), (0, "imitation", False)])
def test_log_barrier_applies_only_without_reward_and_not_to_imitation(monkeypatch, reward, loss, expected):
    vector_env = create_env("secret")
    team = create_team(vector_env, gate="random")
    team.action_head.output.bias.data[0] = -10
    rollout, targets = create_batch(team, vector_env)
    rollout.segment.reward.zero_()[0, 0, 0] = reward
    biases = []
    for weight in (learner_module.BARRIER_WEIGHT, 0.0):
        monkeypatch.setattr(learner_module, "BARRIER_WEIGHT", weight)
        Learner(copy := deepcopy(team), TrainParams(loss=loss)).update_weights(rollout, targets)
        biases.append(copy.action_head.output.bias)
    assert (not torch.equal(*biases)) == expected


def test_with_constant_advantages_only_prediction_trains_more_than_the_value_heads():
    vector_env = create_env("spread", max_steps=3)
    team = create_team(vector_env, gate="random")
    rollout, targets = create_batch(team, vector_env)
    targets = targets._replace(advantage=torch.ones_like(targets.advantage))
    assert list_updated_modules(team, rollout, targets, entropy=0, prediction=0) == VALUE_HEADS
    updated = list_updated_modules(team, rollout, targets, entropy=0, prediction=1)
    assert {"encoder", "message_encoder", "protocol", "core"} < updated and "action_head" not in updated


@pytest.mark.parametrize("name", TEAMS)
def test_episodes_that_are_cut_into_segments_give_the_collected_log_probabilities(monkeypatch, name):
    collector = create_collector("tests.tasks:Script", {"lives": LIVES, "max_steps": 8}, **TEAMS[name])
    rollout, targets = create_batch(collector.team, collector.vector_env, 3)
    pairs, compute_loss = [], learner_module.LOSSES["ppo"]

    def record_loss(log_prob, reference, *arguments):
        pairs.append((log_prob.detach(), reference))
        return compute_loss(log_prob, reference, *arguments)

    monkeypatch.setitem(learner_module.LOSSES, "ppo", record_loss)
    learner = Learner(collector.team, TrainParams(segment_length=3, minibatches=4))
    learner.decay.zero_()
    learner.update_weights(rollout, targets)
    actual, expected = (torch.cat(parts, 1) for parts in zip(*pairs, strict=True))
    assert actual.shape == (3, 3 * 6, 3)
    assert_close(actual, expected, **TOLERANCE)
    assert torch.isin(rollout.segment.log_prob[rollout.segment.active], expected).all()


@pytest.mark.parametrize("loss", ["ppo", "policy_gradient", "imitation"])
@pytest.mark.parametrize(("episode_count", "scale"), [(4, 1), (1, 0), (16, 1e6)])
def test_uneven_batches_and_extreme_rewards_leave_everything_finite(episode_count, scale, loss):
    vector_env = create_env("tests.tasks:Echo", kind="continuous", scale=scale)
    team = create_team(vector_env)
    learner = Learner(team, TrainParams(minibatches=3, loss=loss))
    for seed in range(2):
        metrics = learner.update_weights(
            *create_batch(team, vector_env, episode_count=episode_count, seed=seed)
        ).metrics
        assert torch.stack(list(metrics.values())).isfinite().all()
    assert all(weight.isfinite().all() for weight in team.parameters())


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_optimizer_equals_that_of_torch(name):
    params = TrainParams(optimizer=name, rmsprop={"decay": 0.9, "momentum": 0.5, "epsilon": 0.1})
    expected = deepcopy(actual := [torch.nn.Parameter(torch.randn(3, 2)), torch.nn.Parameter(torch.randn(4))])
    optimizer = create_optimizers(actual, torch.tensor(0.1), params)[0]
    reference = torch.optim.Adam(expected, 0.1, eps=1e-5)
    if name == "rmsprop":
        reference = torch.optim.RMSprop(expected, 0.1, alpha=0.9, eps=0.1, weight_decay=0, momentum=0.5)
    for index in range(4):  # the second weight has no gradient in the first step
        for weight, other in zip(actual[: index + 1], expected, strict=False):
            weight.grad = other.grad = torch.randn_like(weight)
        optimizer.apply_gradients()
        reference.step()
    assert_close(actual, expected)


def test_unknown_optimizer_is_rejected():
    with pytest.raises(ValueError, match="optimizer"):
        TrainParams(optimizer="sgd")


@pytest.mark.parametrize("optimizer", ["muon", "adam", "rmsprop"])
def test_optimizer_state_persists_across_iterations(optimizer):
    vector_env = create_env("secret")
    team = create_team(vector_env)
    run_iterations(trainer := create_trainer(team, vector_env, optimizer=optimizer, epochs=2, minibatches=2), 2)
    assert trainer.optimizers[0].states[team.action_head.output.weight][0] == 8


def test_muon_approximates_that_of_torch():
    actual = [torch.nn.Parameter(torch.zeros(shape)) for shape in [(16, 16), (16, 16), (48, 16), (16, 32)]]
    expected = deepcopy(actual)
    optimizer = Muon(actual, torch.tensor(0.01))
    reference_optimizer = torch.optim.Muon(expected, 0.01 * Muon.GAIN, 0, Muon.MOMENTUM)
    for _ in range(3):
        for weight, reference in zip(actual, expected, strict=True):
            weight.grad = reference.grad = torch.randn_like(weight)
        optimizer.apply_gradients()
        reference_optimizer.step()
    assert all((weight - other).norm() < 0.05 * other.norm() for weight, other in zip(actual, expected, strict=True))


def test_new_scale_of_returns_preserves_the_predictions():
    returns, head, inputs, mask = PopArt(), torch.nn.Linear(3, 1), torch.randn(5, 3), torch.ones(50, dtype=torch.bool)
    returns.update(torch.randn(50), mask, [])
    expected = returns.denormalize(head(inputs))
    returns.update(torch.randn(50) * 300 + 100, mask, [head])
    assert returns.scale > 10
    assert_close(returns.denormalize(head(inputs)), expected, **TOLERANCE)


@pytest.mark.parametrize("protocol", ["broadcast", "groups"])
def test_update_replays_the_recorded_traffic(protocol):
    vector_env = create_env("secret")
    team = create_team(vector_env, channel={"protocol": protocol, "drop": 0.3})
    rollout, targets = create_batch(team, vector_env)
    muted = rollout._replace(segment=rollout.segment._replace(traffic=rollout.segment.traffic._replace(routing=None)))
    first, second, third = (
        Learner(deepcopy(team), TrainParams()).update_weights(batch, targets)[0] for batch in (rollout, rollout, muted)
    )
    assert first == second != third


def test_callback_receives_the_loss_and_error_of_each_head_and_can_stop_training():
    vector_env, received = create_env("secret"), {}
    team = create_team(vector_env)
    rollout, targets = create_batch(team, vector_env)

    def record_metrics(iteration, metrics):
        received[iteration] = metrics
        return iteration == 2

    trainer = create_trainer(team, vector_env, num_envs=8, segment_length=5)
    trainer.run(TrainingData(1000, lambda: [(rollout.segment, targets)], [6 * 4]), [record_metrics])
    assert list(received) == [0, 1, 2]
    expected = {f"{head}_{kind}" for head in ("action", "baseline", "critic") for kind in ("loss", "error")}
    assert expected <= set(received[0]) and expected | {"return"} <= set(received[2])
    assert team.training_steps == (6 + 8 + 8) * 4  # the row of a reset is no step


@pytest.mark.parametrize(("watch", "values"), [("return", [1, 3, 3.05, 2]), ("critic_error", [3, 1, 0.95, 2])])
def test_early_stopping_counts_the_iterations_without_improvement(watch, values):
    callback = EarlyStopping(EarlyStopParams(patience=2, watch=watch, min_delta=0.1))
    assert not any(callback(index, {}) for index in range(3))
    assert [callback(index, {watch: value}) for index, value in enumerate(values)] == [False, False, False, True]


def record_learning_rates(previous_steps):
    vector_env, rates = create_env("secret", max_steps=1000), []
    team = create_team(vector_env)
    team.training_steps += previous_steps
    trainer = create_trainer(team, vector_env, num_envs=2, segment_length=5, lr=0.01, adapt=0.5)
    trainer.run(TrainingData(35), [lambda *_: rates.append(float(trainer.learner.lr))])
    assert team.training_steps == previous_steps + 40
    return torch.tensor(rates)


def test_learning_rate_decays_over_the_steps_and_is_lower_for_a_trained_team(monkeypatch):
    monkeypatch.setattr(trainer_module, "WARM_UP_ITERATIONS", 2)
    expected = 0.01 * (1 - torch.arange(4) * 10 / 35)
    assert_close(record_learning_rates(0), expected)
    assert_close(record_learning_rates(1000), expected * torch.tensor([0.25, 0.5, 0.5, 0.5]))


@pytest.mark.parametrize("gate", ["random", "threshold"])
def test_trainer_resumes_exactly_from_the_state_at_a_boundary(monkeypatch, gate):
    monkeypatch.setattr(trainer_module, "MIN_BOUNDARY_ITERATIONS", 2)
    monkeypatch.setattr(trainer_module, "BOUNDARY_EPISODE_LIMITS", 0)
    vector_env, states = create_env("secret"), []
    team = create_team(vector_env, gain="regret" if gate == "threshold" else None)
    complete, resumed = (create_trainer(deepcopy(team), vector_env, gate, 0.3, num_envs=4) for _ in range(2))
    complete.run(TrainingData(50), on_boundary=states.append)
    resumed.load_state(states[1])
    resumed.run(TrainingData(50))
    assert resumed.reports == complete.reports and len(complete.reports) > 2
    assert_close(resumed.get_state()[0], complete.get_state()[0], atol=0, rtol=0)


def test_divergence_is_reported():
    vector_env = create_env("secret")
    team = create_team(vector_env)
    team.future_head.bias.data.fill_(torch.inf)
    with pytest.raises(ParleyError, match=r"diverged.*train\.lr"):
        run_iterations(create_trainer(team, vector_env, minibatches=1), 1)


@pytest.mark.parametrize("is_native", [False, True])
def test_bfloat16_is_used_only_where_it_is_native_and_by_default_only_for_large_minibatches(monkeypatch, is_native):
    monkeypatch.setattr(hardware, "has_native_bfloat16", lambda device: is_native)
    choices = [("float32", 10**7), ("bfloat16", 10), ("auto", 10), ("auto", 10**7)]
    selected = [hardware.selects_bfloat16(precision, CPU, size) for precision, size in choices]
    assert selected == [False, is_native, False, is_native]


@pytest.mark.parametrize(
    ("num_envs", "step_count", "can_grow", "expected"),
    [
        (None, 10**6, True, 128),
        (None, 11 * 10**6, True, 512),
        (None, 10**9, True, 4096),
        (None, 10**9, False, 128),
        (None, 18_000, True, 30),
        (None, 100, False, 8),
        (8, 10**9, True, 8),
        (128, 100, False, 128),
    ],
)
def test_the_default_batch_shrinks_in_short_rounds_and_grows_on_a_gpu(num_envs, step_count, can_grow, expected):
    params = hardware.scale_batch(TrainParams(num_envs=num_envs), create_env("secret"), step_count, can_grow)
    assert params.num_envs == expected

"""The one training loop: the stored batches first, then iterations of collection, advantages and update."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from pipeline.config.schema import AdvantageParams, TrainParams
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError, RetryableError
from pipeline.models.team import Team
from pipeline.runtime import create_generator, derive_seed
from pipeline.training import cuda_graphs
from pipeline.training.advantages import estimate_targets
from pipeline.training.budget import BudgetSearch, SendRateController
from pipeline.training.callbacks import Callback
from pipeline.training.collector import Collector, Rollout, compute_num_envs, create_training_communication
from pipeline.training.hardware import has_static_iteration
from pipeline.training.initiator_targets import create_labeler
from pipeline.training.learner import Learner, Replicas
from pipeline.training.segment import Segment, Targets
from pipeline.training.unroll import evaluate_actions, replay_segment
from pipeline.training.validation import ScoreTest
from pipeline.training.world_model_learner import WorldModelLearner
from pipeline.trees import tree_map

WARM_UP_ITERATIONS = 10  # of a trained team, whose optimizer state is new
BOUNDARY_EPISODE_LIMITS, MIN_BOUNDARY_ITERATIONS = 4, 25  # between two resets of all environments
MAX_ATTEMPTS = 3
COUNTS = ("env_steps", "episodes", "agent_steps")  # totals of a rollout that are not reported as episode means

State = tuple[dict[str, Tensor], dict[str, Any]]
"""Tensors, and metadata that JSON can hold."""


class TrainingData(NamedTuple):
    """What one run of the trainer learns from."""

    fresh_steps: int
    read_stored: Callable[[], Iterable[tuple[Segment, Targets]]] = list
    stored_steps: Sequence[int] = ()
    """The environment steps of each stored batch."""
    passes: int = 1

    @property
    def total_steps(self) -> int:
        return self.passes * sum(self.stored_steps) + self.fresh_steps


class WorkerPool(Protocol):
    def reset(self, seed: int, *, stagger: bool) -> None: ...

    def collect_segment(self, length: int, *, prefetch: bool = False) -> Rollout:
        """With `prefetch`, also start the next segment, with the weights as they are now."""


class LeadingReplica(Replicas, Protocol):
    num_envs: int
    """This process's share."""

    def reset(self, seed: int, *, stagger: bool) -> None: ...

    def start_iteration(self, learner: Learner) -> None:
        """Make the other replicas collect a segment, and join `learner`'s next update."""


class Trainer:
    """All environments are reset at seeded boundaries. A checkpoint or a retry starts at one, so both are exact."""

    def __init__(
        self,
        team: Team,
        vector_env: VectorEnv,
        train: TrainParams,
        advantages: AdvantageParams,
        budget: float | ScoreTest,
        seed: int,
        workers: WorkerPool | None = None,
        replicas: LeadingReplica | None = None,
    ) -> None:
        self.team, self.vector_env, self.train, self.advantages, self.seed = team, vector_env, train, advantages, seed
        self.is_new_team, self.workers, self.replicas = int(team.training_steps) == 0, workers, replicas
        self.labeler = create_labeler(team)
        self.learner = Learner(team, train, self.labeler)
        self.controller = (
            BudgetSearch(team, budget) if isinstance(budget, ScoreTest) else SendRateController(team, budget)
        )
        has_model = team.config.imagination.model == "learned"
        self.model_learner = WorldModelLearner(team.encoder, train.model) if has_model else None
        self.optimizers = [*self.learner.optimizers, *([self.model_learner.optimizer] if self.model_learner else [])]
        tensors = [self.learner.decay, self.learner.entropy_boost, *self.controller.state]
        tensors += [tensor for optimizer in self.optimizers for tensor in optimizer.list_tensors()]
        self.state_tensors = {f"trainer.{index}": tensor for index, tensor in enumerate(tensors)}
        num_envs = replicas.num_envs if replicas else compute_num_envs(train, vector_env)
        self.collector = Collector(team, vector_env, num_envs, autoreset=True)
        # V-trace corrects for weights that lag, so workers can collect during an update.
        self.overlaps = workers is not None and advantages.estimator == "vtrace"
        self.graph = self._create_graph()
        self.last_rollout: Rollout | None = None
        self.reports: list[dict[str, float]] = []
        self.completed_steps, self.is_finished = 0, False

    def run(
        self,
        data: TrainingData,
        callbacks: Sequence[Callback] = (),
        on_boundary: Callable[[State], None] = lambda state: None,
    ) -> None:
        """After `load_state`, the callbacks first receive the iterations that were already done."""
        self.data, self.on_boundary, reported_count = data, on_boundary, 0
        failures: list[int] = []
        while True:
            try:
                for _ in self._iterate():
                    for iteration in range(reported_count, len(self.reports)):
                        for callback in callbacks:
                            self.is_finished |= bool(callback(iteration, self.reports[iteration]))
                        reported_count += 1
                return
            except RetryableError as error:
                self.load_state(self.boundary_state)
                failures.append(len(self.reports))
                if failures.count(failures[-1]) == MAX_ATTEMPTS:
                    raise ParleyError(f"{error}, {MAX_ATTEMPTS} times on the same steps") from None

    def get_state(self) -> State:
        tensors = self.team.state_dict() | self.state_tensors
        metadata = {"reports": list(self.reports), "words": list(self.team.encoder.vocabulary.ids)}
        progress = {"completed_steps": self.completed_steps, "is_finished": self.is_finished}
        return {name: tensor.clone() for name, tensor in tensors.items()}, metadata | progress

    def load_state(self, state: State) -> None:
        tensors, metadata = state
        for name, tensor in (self.team.state_dict() | self.state_tensors).items():
            tensor.copy_(tensors[name])
        self.team.encoder.vocabulary.ids.clear()
        self.team.encoder.vocabulary.add_words(metadata["words"])
        self.reports = list(metadata["reports"])
        self.completed_steps, self.is_finished = metadata["completed_steps"], metadata["is_finished"]

    def _iterate(self) -> Iterator[None]:
        """Yield before the first iteration that remains, and after each."""
        yield
        _, read_stored, stored_steps, passes = self.data
        stored_count = passes * len(stored_steps)
        batches = islice((batch for _ in range(passes) for batch in read_stored()), len(self.reports), None)
        period = math.ceil(BOUNDARY_EPISODE_LIMITS * self.vector_env.max_steps / self.train.segment_length)
        period = max(period, MIN_BOUNDARY_ITERATIONS)
        while self.completed_steps < self.data.total_steps and not self.is_finished:
            iteration, progress = len(self.reports), self.completed_steps / self.data.total_steps
            seed, phase = derive_seed(self.seed, iteration), (iteration - stored_count) % period
            validates = self.controller.is_validation_due(progress)
            if is_boundary := iteration < stored_count or phase == 0 or validates:
                self.boundary_state = self.get_state()
                self.on_boundary(self.boundary_state)
            if validates:
                self._count_steps(self.controller.validate_gate(self.completed_steps, self.data.total_steps))
            self._set_schedule(iteration, progress)
            if iteration < stored_count:
                metrics = self._learn_stored(*next(batches), seed, is_first_pass=iteration < len(stored_steps))
                step_count = stored_steps[iteration % len(stored_steps)]
                is_new_data = iteration < len(stored_steps) and self.labeler is None
            else:
                if is_boundary:
                    self._reset_envs(seed)
                prefetch = self.overlaps and phase < period - 1
                metrics = self.graph() if self.graph else self._learn_fresh(prefetch)
                step_count, is_new_data = int(metrics["total.env_steps"]), True
            report = self._convert_metrics(metrics)
            self._count_steps(step_count, is_new_data)
            self.reports.append(report | {"training_steps": int(self.team.training_steps)})
            yield
        if not self.is_finished:
            self._count_steps(self.controller.finalize_gate(self.last_rollout))
        self.is_finished = True

    def _count_steps(self, step_count: int, is_new_data: bool = True) -> None:
        self.completed_steps += step_count
        self.team.training_steps += step_count * is_new_data

    def _set_schedule(self, iteration: int, progress: float) -> None:
        scale = 1 if self.is_new_team else self.train.adapt * min(1, (iteration + 1) / WARM_UP_ITERATIONS)
        self.learner.decay.fill_(scale * (1 - progress))
        self.controller.progress.fill_(progress)

    def _reset_envs(self, seed: int) -> None:
        stagger = self.vector_env.max_steps > self.train.segment_length
        (self.workers or self.collector).reset(seed, stagger=stagger)
        if self.replicas:
            self.replicas.reset(seed, stagger=stagger)
        if self.labeler:
            self.labeler.reset(seed, self.collector.num_envs, self.vector_env.env.agents)

    def _learn_stored(self, segment: Segment, targets: Targets, seed: int, is_first_pass: bool) -> dict[str, Tensor]:
        team, generator, metrics = self.team, create_generator(self.team.device, seed), {}
        self.last_rollout = None
        if self.is_new_team and not self.reports:
            self.learner.update_normalizers(segment)
        if self.model_learner and is_first_pass:
            step_count = math.ceil(self.train.model.first_steps / len(self.data.stored_steps))
            metrics = self.model_learner.update_weights(segment, step_count, generator)
        if self.labeler:  # the gate that is being trained decides who sends
            self.labeler.reset(seed, *segment.continues.shape[1:])
            segment = segment._replace(traffic=None)
        communication, length = create_training_communication(team), self.train.segment_length
        rollout = replay_segment(team, segment, communication, generator, segment_length=length)
        return metrics | self._learn(rollout, targets, controls_gate=self.labeler is not None)

    def _learn_fresh(self, prefetch: bool = False) -> dict[str, Tensor]:
        self.last_rollout = None  # frees its memory
        if self.replicas:
            self.replicas.start_iteration(self.learner)
        if self.workers:
            rollout = self.workers.collect_segment(self.train.segment_length, prefetch=prefetch)
        else:
            rollout = self.collector.collect_segment(self.train.segment_length)
        segment = rollout.segment
        evaluation = evaluate_actions(self.team, segment, rollout.carry) if self.overlaps else None
        targets = estimate_targets(segment, self.advantages, evaluation)
        metrics = self._learn(rollout, targets, controls_gate=True, replicas=self.replicas)
        if self.is_new_team:
            self.learner.control_entropy(metrics["entropy_share"])
        if self.model_learner:
            generator = create_generator(self.team.device, self.seed, "model", len(self.reports))
            metrics |= self.model_learner.update_weights(segment, self.train.model.steps, generator)
        return metrics

    def _learn(
        self, rollout: Rollout, targets: Targets, controls_gate: bool, replicas: Replicas | None = None
    ) -> dict[str, Tensor]:
        metrics, gains, totals = self.learner.update_weights(rollout, targets, replicas)
        if controls_gate:
            self.controller.update_gate(metrics["message_rate"], gains)
        if gains is not None:  # the carry is cloned because a CUDA graph overwrites it
            self.last_rollout = rollout._replace(carry=tree_map(Tensor.clone, rollout.carry))
        self.learner.update_normalizers(rollout.segment)
        return metrics | {f"total.{name}": total for name, total in totals.items()}

    def _convert_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        """Copy the metrics to the host, and check them."""
        weight_sum = self.team.action_head.output.weight.detach().sum()
        *values, weight_sum = torch.stack([*(value.float() for value in metrics.values()), weight_sum]).tolist()
        report = dict(zip(metrics, values, strict=True))
        if not report.pop("is_valid", True):  # a graph cannot raise, so the steps are repeated eagerly
            self.graph = None
            raise RetryableError("a check failed inside a CUDA graph")
        totals = {name.removeprefix("total."): report.pop(name) for name in metrics if name.startswith("total.")}
        if not math.isfinite(weight_sum + sum(report.values())):
            raise ParleyError("training diverged: a loss is not finite; lower train.lr")
        if episode_count := totals.get("episodes"):
            report |= {name: total / episode_count for name, total in totals.items() if name not in COUNTS}
        return report

    def _create_graph(self) -> cuda_graphs.GraphedFunction | None:
        is_static = has_static_iteration(self.team, self.vector_env, self.advantages)
        if not is_static or self.workers or self.team.device.type not in cuda_graphs.RECORDERS:
            return None
        self.vector_env.is_captured, labelers = True, [self.labeler] if self.labeler else []
        generators = [*self.collector.generators.values(), *(labeler.generator for labeler in labelers)]
        owners = [self.collector, self.vector_env, self.vector_env.env, *labelers]
        return cuda_graphs.GraphedFunction(self._learn_fresh, owners, generators)

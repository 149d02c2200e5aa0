"""Data-parallel training on the CPU: each replica collects a share of the environments, and computes its gradients.

The stage's own process is the first replica, and the only one that changes the team. Every message that it sends to a
follower carries the team's tensors, so a follower has no state that outlives a reset.
"""

import io
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from torch import Tensor

from pipeline.config.schema import Params, Round
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError, RetryableError, describe_worker_error
from pipeline.models.team import Team
from pipeline.runtime import configure_process, derive_seed
from pipeline.training.advantages import estimate_targets
from pipeline.training.collector import Collector, compute_num_envs, split_envs
from pipeline.training.hardware import compute_replica_count
from pipeline.training.initiator_targets import create_labeler
from pipeline.training.learner import Learner


def send_message(connection: Connection, message: object) -> None:
    """Tensors are pickled as NumPy arrays, which is many times faster."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {Tensor: lambda tensor: (torch.from_numpy, (tensor.numpy(),))}
    pickler.dump(message)
    connection.send_bytes(buffer.getbuffer())


class Leader:
    is_new: bool
    """The followers have not received their settings."""

    def __init__(self, params: Params, round_: Round, team: Team, env_counts: list[int]) -> None:
        self.num_envs, *self.follower_env_counts = env_counts
        self.arrays = [tensor.numpy() for tensor in team.state_dict().values()]
        self.settings = pickle.dumps((params, round_, team))  # before training, since a teacher is the start team
        self._start_followers()

    def reset(self, seed: int, *, stagger: bool) -> None:
        self.pending_reset: tuple[int, bool] | None = seed, stagger

    def start_iteration(self, learner: Learner) -> None:
        with self._restart_on_failure():
            for index, connection in enumerate(self.connections):
                if self.is_new:
                    connection.send((self.settings, index, self.follower_env_counts[index]))
                send_message(connection, (self.arrays, (self.pending_reset, learner.decay, learner.entropy_boost)))
        self.is_new, self.pending_reset = False, None

    def reduce_values[Value, Result](self, value: Value, combine: Callable[[list[Value]], Result]) -> Result:
        with self._restart_on_failure():
            values = [value, *(connection.recv() for connection in self.connections)]
        for error in (other for other in values if isinstance(other, ParleyError)):
            raise error
        result = combine(values)
        with self._restart_on_failure():
            for connection in self.connections:
                send_message(connection, (self.arrays, result))
        return result

    def close(self) -> None:
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()

    def _start_followers(self) -> None:
        context, self.is_new = multiprocessing.get_context("spawn"), True
        self.processes: list[BaseProcess] = []
        self.connections: list[Connection] = []
        for _ in self.follower_env_counts:
            connection, other_end = context.Pipe()
            with other_end:
                (process := context.Process(target=run_follower, args=[other_end], daemon=True)).start()
            self.processes.append(process)
            self.connections.append(connection)

    @contextmanager
    def _restart_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self.close()
            self._start_followers()
            raise RetryableError("a training process died; to train in one process, set workers: 1") from None


class Follower:
    def __init__(self, connection: Connection, team: Team) -> None:
        self.connection, self.arrays = connection, [tensor.numpy() for tensor in team.state_dict().values()]

    def receive_message(self) -> Any:
        arrays, message = self.connection.recv()
        for own, new in zip(self.arrays, arrays, strict=True):
            own[...] = new
        return message

    def reduce_values[Value, Result](self, value: Value, combine: Callable[[list[Value]], Result]) -> Result:
        send_message(self.connection, value)
        return self.receive_message()


def open_replicas(
    params: Params, round_: Round, team: Team, vector_env: VectorEnv, step_count: int
) -> closing[Leader] | nullcontext[None]:
    """Start the followers for a round of `step_count` fresh steps, unless it trains in one process."""
    if (replica_count := compute_replica_count(params, team, vector_env, step_count)) == 1:
        return nullcontext()
    env_counts = split_envs(compute_num_envs(params.train, vector_env), replica_count)
    return closing(Leader(params, round_, team, env_counts))


def run_follower(connection: Connection) -> None:
    """Train until the leader's end of `connection` closes, as it does when that process is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_process("cpu")
    with suppress(EOFError, ConnectionError):
        settings, index, num_envs = connection.recv()
        try:
            _follow_leader(connection, settings, index, num_envs)
        except (Exception, SystemExit) as error:
            connection.send(ParleyError(describe_worker_error(error)))
            while connection.recv_bytes():  # the leader may write before it reads the error
                pass


def _follow_leader(connection: Connection, settings: bytes, index: int, num_envs: int) -> None:
    params, round_, team = pickle.loads(settings)
    vector_env, labeler = create_vector_env(params.env, round_.env_options, workers=1), create_labeler(team)
    collector, learner = Collector(team, vector_env, num_envs, autoreset=True), Learner(team, params.train, labeler)
    follower = Follower(connection, team)
    while True:
        reset, learner.decay, learner.entropy_boost = follower.receive_message()
        if reset:
            collector.reset(seed := derive_seed(reset[0], "replica", index), stagger=reset[1])
            if labeler:
                labeler.reset(seed, num_envs, vector_env.env.agents)
        rollout = collector.collect_segment(params.train.segment_length)
        learner.update_weights(rollout, estimate_targets(rollout.segment, params.advantages), follower)

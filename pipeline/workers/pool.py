"""Splits the environments among workers. Each worker owns a collector, and receives the weights with each job."""

import faulthandler
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pkgutil import resolve_name
from typing import Any, Protocol

import torch

from pipeline.config.schema import Params, Round
from pipeline.envs.adapters.worker import TIMEOUT_VARIABLE, read_timeout
from pipeline.envs.registry import create_vector_env
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError, RetryableError, create_import_error, describe_worker_error
from pipeline.models.team import Team
from pipeline.runtime import configure_process, count_cores, derive_seed
from pipeline.training.collector import Collector, Rollout, compute_num_envs, split_envs, sum_totals
from pipeline.trees import concatenate_trees, tree_map

ENGINES = {"processes": "processes:Processes", "ray": "ray_actors:RayActors"}
STDERR_DESCRIPTOR = 2

_collectors: list["TimedCollector"] = []  # in a worker, its current one


class Engine(Protocol):
    def submit_job(self, worker: int, *arguments: object) -> Callable[[], bytes]:
        """Start `run_job(*arguments)`. The result waits for it, and raises `RetryableError` if the worker died."""

    def close(self) -> None: ...


class TimedCollector(Collector):
    """Ends its process with a stack dump if one step exceeds `timeout` seconds, even in native code."""

    timeout: int

    def run_step(self, *arguments: Any, **options: Any) -> Any:
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=STDERR_DESCRIPTOR)
        return super().run_step(*arguments, **options)


class Pool:
    def __init__(self, engine: Engine, team: Team, env_settings: bytes, env_counts: list[int]) -> None:
        self.engine, self.team, self.env_settings, self.env_counts = engine, team, env_settings, env_counts
        self.timeout = read_timeout()
        self.reset(0, stagger=False)

    def reset(self, seed: int, *, stagger: bool) -> None:
        self.seed: int | None = seed
        self.stagger = stagger
        self.pending: list[Callable[[], bytes]] = []

    def collect_segment(self, length: int, *, prefetch: bool = False) -> Rollout:
        try:
            parts: list[Rollout] = [pickle.loads(wait()) for wait in self.pending or self._submit_jobs(length)]
        except RetryableError:
            limit = f"{TIMEOUT_VARIABLE}={self.timeout} seconds"
            raise RetryableError(f"engine: a worker died, or a step exceeded {limit} (see any stack above)") from None
        self.pending = self._submit_jobs(length) if prefetch else []
        totals = sum_totals([part.totals for part in parts])
        rows, carry = (
            concatenate_trees([part[:4] for part in parts], 1),
            concatenate_trees([part.carry for part in parts]),
        )
        return tree_map(lambda tensor: tensor.to(self.team.device), Rollout(*rows, carry, totals))

    def _submit_jobs(self, length: int) -> list[Callable[[], bytes]]:
        team, seed, self.seed = pickle.dumps(deepcopy(self.team).cpu()), self.seed, None
        jobs = []
        for worker, count in enumerate(self.env_counts):
            reset = None if seed is None else (count, derive_seed(seed, worker), self.stagger)
            jobs.append(self.engine.submit_job(worker, self.env_settings, team, length, reset, self.timeout))
        return jobs


@contextmanager
def open_pool(params: Params, round_: Round, team: Team, vector_env: VectorEnv) -> Iterator[Pool | None]:
    if (name := params.engine) == "local":
        yield None
        return
    env_counts = split_envs(compute_num_envs(params.train, vector_env), params.workers or count_cores())
    try:
        engine: Engine = resolve_name(f"pipeline.workers.{ENGINES[name]}")(len(env_counts), run_job)
    except ImportError as error:
        raise create_import_error(error, f"engine: {name}") from None
    try:
        yield Pool(engine, team, pickle.dumps((params.env, round_.env_options)), env_counts)
    finally:
        engine.close()


def run_job(env_settings: bytes, team: bytes, length: int, reset: tuple[int, int, bool] | None, timeout: int) -> bytes:
    """Collect one segment in a worker. `reset` holds the number of environments, the seed and `stagger`."""
    if not reset and not _collectors:
        raise RetryableError  # the worker was restarted
    faulthandler.enable(STDERR_DESCRIPTOR)
    faulthandler.dump_traceback_later(timeout, exit=True, file=STDERR_DESCRIPTOR)
    try:
        if reset:
            vector_env = _get_vector_env(env_settings)
            _collectors[:] = [TimedCollector(pickle.loads(team), vector_env, reset[0], autoreset=True)]
            _collectors[0].reset(reset[1], stagger=reset[2])
        _collectors[0].team, _collectors[0].timeout = pickle.loads(team), timeout
        return pickle.dumps(_collectors[0].collect_segment(length))
    except (Exception, SystemExit) as error:
        raise ParleyError(describe_worker_error(error)) from None
    finally:
        faulthandler.cancel_dump_traceback_later()


@cache
def _get_vector_env(env_settings: bytes) -> VectorEnv:
    configure_process("cpu")
    torch.set_num_threads(1)
    return create_vector_env(*pickle.loads(env_settings), workers=1)

"""Divides the copies of a Python environment between this process and workers."""

import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from pipeline.envs.adapters.instances import InstanceConfig, InstanceGroup, InstanceRunner
from pipeline.envs.adapters.worker import Worker, read_timeout
from pipeline.errors import ParleyError

MIN_COPIES = 4  # with fewer, the environment is not timed
MIN_STEP_SECONDS = 8e-5  # of one copy; pickling its result takes about a quarter of this
MIN_SHARE_SECONDS = 4e-3  # of all copies in one process, which must repay its start and each round trip
TRIAL_INDEX = 0  # of a copy that only shows that a worker can create one


class InstancePool:
    """A copy stays in the process that created it, and copy 0 in this one. No result depends on the assignment."""

    def __init__(self, config: InstanceConfig, first: Any) -> None:
        self.config, self.local = config, InstanceGroup(config)
        self.local.runners[0] = InstanceRunner(first, config)
        self.workers: list[Worker] = []
        self.owners: list[Worker | None] = [None]
        self.max_processes = 1
        self.measure_step_seconds: Callable[[], float] = float
        self.create_first: Callable[[], Any] | None = None
        self.local_seconds = 0.0  # of this process's share of the last call

    def create_copies(self, count: int, replace: bool) -> None:
        """Make sure that `count` copies exist. With `replace`, all of them are new."""
        start = 0 if replace else len(self.owners)
        if count > len(self.owners):
            self._start_workers(count)
            while len(self.owners) < count:
                self.owners.append(min([None, *self.workers], key=self.owners.count))
        self.run_method("create", {index: None if index else self.create_first for index in range(start, count)})

    def run_method(self, method: str, arguments: dict[int, Any]) -> list[Any]:
        """Call a method of `InstanceGroup` on the copies in `arguments`, and return the results in their order."""
        shares: dict[Worker | None, dict[int, Any]] = {}
        for index, argument in arguments.items():
            shares.setdefault(self.owners[index], {})[index] = argument
        local_share, torch_state = shares.pop(None, {}), torch.get_rng_state()
        requests = [(worker, (method, shares[worker])) for worker in self.workers if worker in shares]
        try:
            for worker, request in requests:
                worker.send_request(request)
            start, call = time.perf_counter(), getattr(self.local, method)
            results = {index: call(index, argument) for index, argument in local_share.items()}
            self.local_seconds = time.perf_counter() - start
            for worker, _ in requests:
                results |= worker.receive_results()
        except BaseException:
            self.close()  # replies may be unread; the next `create_copies` starts again
            raise
        finally:
            torch.set_rng_state(torch_state)  # the caller's draws must not depend on which copies are local
        return [results[index] for index in arguments]

    def close(self) -> None:
        self.owners = []
        while self.workers:
            self.workers.pop().close()
        self.local.close()

    def _start_workers(self, copy_count: int) -> None:
        if self.max_processes == 1 or copy_count < MIN_COPIES:
            return
        step_seconds = self.measure_step_seconds()
        process_count = min(self.max_processes, copy_count, int(step_seconds * copy_count / MIN_SHARE_SECONDS))
        if step_seconds < MIN_STEP_SECONDS or process_count <= 1 + len(self.workers):
            return
        timeout = read_timeout()
        new_workers: list[Worker] = []
        try:
            pickled_config = pickle.dumps(self.config)
            for _ in range(process_count - 1 - len(self.workers)):
                new_workers.append(Worker(pickled_config, timeout))
                new_workers[-1].send_request(("create", {TRIAL_INDEX: None}))
            for worker in new_workers:
                worker.receive_results()
            self.workers += new_workers
        except (ParleyError, OSError, pickle.PicklingError, AttributeError, TypeError) as error:
            # For example, only this process has registered the environment.
            print(f"No more processes step the environment, since a new one failed: {error}", file=sys.stderr)
            self.max_processes = 1
            for worker in new_workers:
                worker.close()

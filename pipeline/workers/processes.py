"""`engine: processes`: workers on this machine."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from pipeline.errors import RetryableError


class Processes:
    """Each worker is a separate executor, so that the death of one does not break the others."""

    def __init__(self, worker_count: int, function: Callable[..., bytes]) -> None:
        self.function, self.executors = function, [_create_executor() for _ in range(worker_count)]

    def submit_job(self, worker: int, *arguments: object) -> Callable[[], bytes]:
        try:
            future = self.executors[worker].submit(self.function, *arguments)
        except BrokenProcessPool:
            self.executors[worker] = _create_executor()
            future = self.executors[worker].submit(self.function, *arguments)
        return lambda: _wait_for_result(future)

    def close(self) -> None:
        for executor in self.executors:
            executor.shutdown(cancel_futures=True)


def _wait_for_result(future: Future[bytes]) -> bytes:
    try:
        return future.result()
    except BrokenProcessPool:
        raise RetryableError from None


def _create_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)


def _exit_with_parent() -> None:
    """A worker would otherwise outlive a stage that is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()

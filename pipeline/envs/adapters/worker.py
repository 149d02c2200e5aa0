"""A process that steps some copies of an environment, and the parent's handle of it."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

from pipeline.envs.adapters.instances import InstanceGroup
from pipeline.errors import ParleyError, RetryableError, describe_error

TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS = "PARLEY_WORKER_TIMEOUT", "120"
TIMEOUT_EXIT_CODE = 1  # faulthandler's
TIMER_SLACK_SECONDS, PARENT_POLL_SECONDS, CLOSE_TIMEOUT_SECONDS = 0.5, 0.5, 10


class WorkerDiedError(ParleyError, RetryableError):
    """Training repeats its last steps with new workers, and any other stage prints the message."""


class Worker:
    """Unlike `multiprocessing`, this does not import the parent's main module, and with it torch."""

    def __init__(self, pickled_config: bytes, timeout: int) -> None:
        self.timeout = timeout
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        self.send_request((pickled_config, self.timeout, os.getpid()))

    def send_request(self, request: Any) -> None:
        with suppress(BrokenPipeError):  # `receive_results` reports the cause
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()

    def receive_results(self) -> dict[int, Any]:
        try:
            results = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise WorkerDiedError(f"workers: a process that steps the environment {self._describe_exit()}") from None
        if isinstance(results, str):
            raise ParleyError(results)
        return results

    def close(self) -> None:
        """The worker closes its environments when its input ends."""
        for pipe in (self.process.stdout, self.process.stdin):
            with suppress(BrokenPipeError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(CLOSE_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.wait()

    def _describe_exit(self) -> str:
        self.close()
        if (code := self.process.returncode) < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        if code == TIMEOUT_EXIT_CODE:
            return f"failed, or a step exceeded {TIMEOUT_VARIABLE}={self.timeout} seconds (see the stack above)"
        return f"exited with code {code}"


def read_timeout() -> int:
    """Return the seconds that a worker may take for one step."""
    if not (timeout := os.environ.get(TIMEOUT_VARIABLE, DEFAULT_TIMEOUT_SECONDS)).isdecimal() or not int(timeout):
        raise ParleyError(f"{TIMEOUT_VARIABLE} must be a positive integer of seconds; got {timeout!r}")
    return min(int(timeout), 10**6)


def serve_requests() -> None:
    """A request holds a method of `InstanceGroup` and its argument by copy. The reply is the results, or an error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the environment prints must not reach `replies`
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it
    faulthandler.enable()
    with suppress(EOFError, BrokenPipeError):
        pickled_config, timeout, parent_id = pickle.load(requests)
        threading.Thread(target=_exit_with_parent, args=[parent_id], daemon=True).start()
        group = InstanceGroup(pickle.loads(pickled_config))
        try:
            while True:
                method, arguments = pickle.load(requests)
                replies.write(_run_request(group, method, arguments, timeout))
                replies.flush()
        finally:
            group.close()


def _run_request(group: InstanceGroup, method: str, arguments: dict[int, Any], timeout: int) -> bytes:
    """faulthandler's timer also ends a hang in native code. Restarting it is slow, so that is done only as needed."""
    results, restart_time = {}, 0.0
    try:
        for index, argument in arguments.items():
            if (now := time.monotonic()) >= restart_time:
                faulthandler.dump_traceback_later(timeout + TIMER_SLACK_SECONDS, exit=True)
                restart_time = now + TIMER_SLACK_SECONDS
            results[index] = getattr(group, method)(index, argument)
        return pickle.dumps(results, pickle.HIGHEST_PROTOCOL)
    except (Exception, SystemExit) as error:  # only text is sent, since an exception may not survive pickling
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"workers: the environment raised {error!r:.300} in {frame.filename}, line {frame.lineno}"
        return pickle.dumps(describe_error(error) or cause)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _exit_with_parent(parent_id: int) -> None:
    """A worker that is inside a step does not see its input end."""
    while os.getppid() == parent_id:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(0)

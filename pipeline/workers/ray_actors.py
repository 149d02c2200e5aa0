"""`engine: ray`: actors on the cluster that `RAY_ADDRESS` names, or else on a new local Ray instance."""

import logging
import os
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from pipeline.errors import ParleyError, RetryableError

# Ray reads these when it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
# Otherwise, under `uv run`, Ray uploads the working directory and starts each worker through uv.
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
if not os.environ.get("RAY_ADDRESS"):  # despite its name, this binds a node to loopback on every operating system
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray


class Worker:
    def run_job(self, function: Callable[..., bytes], *arguments: object) -> bytes:
        return function(*arguments)


def start_local_ray(worker_count: int) -> Any:
    # Even with the dashboard and usage statistics off, Ray's API server asks the clouds' metadata services where
    # it runs. No setting stops that, and actors do not need the server, so it is not started.
    with patch("ray._private.node.Node.start_api_server"):
        return ray.init(
            "local",
            num_cpus=worker_count,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def connect_to_cluster(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError:
        raise ParleyError(
            f"engine: the Ray token for RAY_ADDRESS={address} is missing or invalid; set RAY_AUTH_TOKEN or "
            "RAY_AUTH_TOKEN_PATH to the cluster's token, or RAY_AUTH_MODE=disabled if the cluster has none"
        ) from None


class RayActors:
    def __init__(self, worker_count: int, function: Callable[..., bytes]) -> None:
        if address := os.environ.get("RAY_ADDRESS"):
            connect_to_cluster(address)
        else:
            start_local_ray(worker_count)
        self.actor_class: Any = ray.remote(num_cpus=1)(Worker)
        self.function = function
        self.actors: list[Any] = [self.actor_class.remote() for _ in range(worker_count)]

    def submit_job(self, worker: int, *arguments: object) -> Callable[[], bytes]:
        reference = self.actors[worker].run_job.remote(self.function, *arguments)

        def wait_for_result() -> bytes:
            try:
                return ray.get(reference)
            except ray.exceptions.RayActorError:
                for actor in self.actors:  # all restart from the last boundary
                    ray.kill(actor)
                self.actors = [self.actor_class.remote() for _ in self.actors]
                raise RetryableError from None
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error

        return wait_for_result

    def close(self) -> None:
        ray.shutdown()

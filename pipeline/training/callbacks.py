"""Callbacks receive the metrics of each iteration, and can end a round."""

import math
from collections.abc import Callable

from pipeline.config.schema import EarlyStopParams

Callback = Callable[[int, dict[str, float]], bool | None]
"""Receives the iteration and its metrics, and returns True to stop.

The metrics are `<head>_loss` and `<head>_error` for the heads `action`, `baseline` and `critic`, `entropy_share`,
`message_rate` and `training_steps`. If an episode finished in the iteration, they include `return` and the task's own.
"""


class EarlyStopping:
    def __init__(self, params: EarlyStopParams) -> None:
        self.params, self.best, self.stale_count = params, -math.inf, 0

    def __call__(self, iteration: int, metrics: dict[str, float]) -> bool:
        if (name := self.params.watch) in metrics:
            quality, self.stale_count = metrics[name] if name == "return" else -metrics[name], self.stale_count + 1
            if quality > self.best + self.params.min_delta:
                self.best, self.stale_count = quality, 0
        return self.params.patience is not None and self.stale_count >= self.params.patience

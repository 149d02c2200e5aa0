"""Trains BenchMARL's IPPO or MAPPO on a VMAS scenario, without evaluation and without loggers."""

import json
import sys
import tempfile
from typing import Any

import torch
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import VmasTask
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig

from benchmarks.trainers import print_iteration, print_weight_count


class IterationReporter(Callback):
    def on_batch_collected(self, batch: Any) -> None:
        (group,) = self.experiment.group_map
        self.mean_return = float(batch["next", group, "episode_reward"][batch["next", "done"][..., 0]].mean())

    def on_train_end(self, training_td: Any, group: str) -> None:
        print_iteration(self.experiment.total_frames, self.mean_return)


def train_algorithm(
    algorithm: str,
    scenario: str,
    options: dict[str, Any],
    device: str,
    changes: dict[str, Any],
    layers: list[int] | None = None,
) -> None:
    """`options`, `changes` and `layers` override the default configs of the task, the experiment and the model."""
    task, model = VmasTask[scenario.upper()].get_from_yaml(), MlpConfig.get_from_yaml()
    task.config.update(options)
    if layers:
        model.num_cells, model.activation_class = layers, torch.nn.ReLU
    config, algorithm_config = ExperimentConfig.get_from_yaml(), algorithm_config_registry[algorithm].get_from_yaml()
    vars(config).update(changes, evaluation=False, render=False, create_json=False, loggers=[])
    config.sampling_device = config.train_device = config.buffer_device = device
    with tempfile.TemporaryDirectory() as config.save_folder:
        experiment = Experiment(task, algorithm_config, model, 0, config, model, [IterationReporter()])
        experiment.run()
    print_weight_count(sum(weight.numel() for loss in experiment.losses.values() for weight in loss.parameters()))


if __name__ == "__main__":
    train_algorithm(**json.loads(sys.argv[1]))

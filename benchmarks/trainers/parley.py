"""Trains a silent Parley team, with the trainer and the workers that `train_channel` creates."""

import os

from pipeline.cli import import_permanently

# The process starts as a stage's does.
os.environ.setdefault("OMP_NUM_THREADS", "1")
import_permanently("pipeline.training.trainer")

import json
import math
import sys
from typing import Any

import torch

from benchmarks.trainers import print_iteration, print_weight_count
from pipeline.config.presets import DEFAULT, read_preset
from pipeline.config.schema import Params
from pipeline.envs.registry import create_vector_env
from pipeline.models.team import Team, TeamConfig
from pipeline.runtime import configure_process
from pipeline.training.trainer import Trainer, TrainingData
from pipeline.workers.pool import open_pool
from pipeline.workers.replicas import open_replicas


def train_team(step_count: int, changes: dict[str, Any]) -> None:
    """`changes` holds the sections of params.yaml that differ from the defaults."""
    params = Params.model_validate(changes | {"rounds": read_preset(DEFAULT)["rounds"]})
    device, vector_env = configure_process(params.device), create_vector_env(params.env)
    torch.manual_seed(params.seed)
    team = Team(TeamConfig.create(vector_env, params)).to(device)
    team.set_gate("never")
    initial_weights = {weight: weight.detach().clone() for weight in team.parameters()}

    def report_iteration(iteration: int, metrics: dict[str, float]) -> None:
        print_iteration(int(metrics["training_steps"]), metrics.get("return", math.nan))

    arguments = params, params.get_round("silent"), team, vector_env
    with open_pool(*arguments) as workers, open_replicas(*arguments, step_count) as replicas:
        trainer = Trainer(team, vector_env, params.train, params.advantages, 0, params.seed, workers, replicas)
        trainer.run(TrainingData(step_count), [report_iteration])
    # The weights of the channel and of disabled losses are not used, and do not count.
    print_weight_count(sum(weight.numel() for weight, initial in initial_weights.items() if not weight.equal(initial)))


if __name__ == "__main__":
    train_team(**json.loads(sys.argv[1]))

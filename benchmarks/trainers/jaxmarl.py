"""Trains one of JaxMARL's IPPO baselines on `simple_spread`. Only its logging is replaced."""

import json
import runpy
import sys
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.experimental
import yaml
from jax.experimental import io_callback

from benchmarks.trainers import JAXMARL_EPISODE_STEPS, print_iteration, print_weight_count


def train_baseline(directory: str, network: str, device: str, changes: dict[str, Any]) -> None:
    """`network` is `ff` or `rnn`. `changes` overrides keys of that baseline's own config."""
    jax.config.update("jax_platforms", "cpu" if device == "cpu" else "cuda,cpu")  # callbacks run on the CPU
    baselines = Path(directory, "baselines/IPPO")
    config = yaml.safe_load((baselines / f"config/ippo_{network}_mpe.yaml").read_text())
    config |= {key: float(config[key]) for key in ("LR", "TOTAL_TIMESTEPS")} | changes  # PyYAML reads 1e7 as text
    config["TOTAL_TIMESTEPS"] = int(config["TOTAL_TIMESTEPS"])
    agent_count, iterations = config.get("ENV_KWARGS", {}).get("num_agents", 3), count(1)

    def report_iteration(mean_return: Any) -> None:
        print_iteration(next(iterations) * config["NUM_ENVS"] * config["NUM_STEPS"], float(mean_return))

    def log_metrics(callback: Any, result_shape: None, metrics: dict[str, Any]) -> None:
        """The baseline logs returns times `agent_count`, and zeros for environments in their first episode."""
        returns, lengths = metrics["returned_episode_returns"].mean(), metrics["returned_episode_lengths"].mean()
        io_callback(report_iteration, None, returns / lengths * JAXMARL_EPISODE_STEPS / agent_count)

    sys.path.insert(0, directory)
    sys.modules["wandb"] = ModuleType("wandb")
    jax.experimental.io_callback = log_metrics
    train = runpy.run_path(str(baselines / f"ippo_{network}_mpe.py"))["make_train"](config)
    state = jax.block_until_ready(jax.jit(train)(jax.random.PRNGKey(config["SEED"])))["runner_state"]
    jax.effects_barrier()
    train_state = state[0][0] if network == "rnn" else state[0]
    print_weight_count(sum(weight.size for weight in jax.tree.leaves(train_state.params)))


if __name__ == "__main__":
    train_baseline(**json.loads(sys.argv[1]))

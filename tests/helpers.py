import contextlib
import json
import shutil
from pathlib import Path

import pandas as pd
import torch
from click.testing import CliRunner
from ruamel.yaml import YAML

from pipeline.cli import main
from pipeline.communication import gates
from pipeline.config.presets import merge_values, read_preset
from pipeline.config.schema import AdvantageParams, EnvParams, TrainParams
from pipeline.envs.registry import create_vector_env
from pipeline.models.team import CommunicationConfig, Team, TeamConfig
from pipeline.storage.teams import read_team
from pipeline.training.episodes import record_episodes, run_episodes
from pipeline.training.trainer import Trainer, TrainingData

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
ROUND_STAGES = ["collect", "advantages", "train_channel", "train_initiator", "evaluate"]


def create_round(start="scratch", gate="random", steps=8000, budget=0.5, **more):
    values = {"start": start, "gate": gate, "steps": steps, "budget": budget}
    return values | {"env_options": {}, "logs": "data/none"} | more


# Three agents earn 1 for naming a word that only one of them sees. They learn it in about a second.
TINY = {
    "device": "cpu",
    "env": {"id": "secret", "options": {"chance": 1.0, "max_steps": 2}},
    "rounds": {"talk": create_round(gate="always", steps=5000, budget=1.0)},
    "team": {"width": 32},
    "train": {"num_envs": 64, "segment_length": 4, "minibatches": 2, "lr": 0.025},
    "evaluate": {"episodes": 200, "greedy": True},
}
# A word appears at half of the steps. `gated` learns to send only then, and earns nearly 3 instead of 2.
SHORT_RUN = TINY | {
    "env": {"id": "secret", "options": {"max_steps": 3}},
    "rounds": {
        "silent": create_round(gate="never", steps=None, budget=0),
        "open": create_round(steps=8000, budget=0.7),
        "gated": create_round("open", "learned", steps=6000, budget=0.2),
    },
}


class Project:
    """A directory in which the real commands run, inside this process."""

    def __init__(self, path):
        self.path = path

    def configure(self, base, **changes):
        """Start from a preset's name or from values. `rounds` and `env` replace the base's when `base` is a dict."""
        values = read_preset(base) if isinstance(base, str) else dict(base)
        if not isinstance(base, str):
            values |= {key: changes.pop(key) for key in ("rounds", "env") if key in changes}
        self.values = merge_values({"device": "cpu"} | values, changes)
        yaml = YAML(typ="safe")
        yaml.sort_base_mapping_type_on_output = False
        yaml.dump(self.values, self.path / "params.yaml")

    def invoke(self, *arguments):
        with contextlib.chdir(self.path):
            return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def run(self, *arguments):
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.output
        return result.output

    def get_error(self, *arguments):
        """Return the one line with which a command fails."""
        result = self.invoke(*arguments)
        assert result.exit_code == 1, result.output
        message = result.output[result.output.index("Error: ") :].strip()
        assert "\n" not in message
        return message

    def repro(self, report=True):
        self.run("validate")
        self.run("initialize")
        for name in self.values["rounds"]:
            self.run_round(name)
        if report:
            self.run("report")

    def run_all_rounds(self):
        """`repro` without the stages `validate` and `report`."""
        self.run("initialize")
        for name in self.values["rounds"]:
            self.run_round(name)

    def run_round(self, name, stages=ROUND_STAGES):
        for stage in stages:
            self.run(stage, name)

    def copy(self, path):
        shutil.copytree(self.path, path, dirs_exist_ok=True)
        other = Project(path)
        other.values = self.values
        return other

    def read_metrics(self, name):
        return json.loads((self.path / "data/results" / name / "metrics.json").read_text())

    def read_table(self, directory):
        return pd.read_parquet(self.path / "data" / directory)

    def read_team(self, name):
        return read_team(self.path / "data/teams" / name, CPU)


def create_env(task, **options):
    return create_vector_env(EnvParams(id=task, options=options))


def create_new_team(vector_env, **sections):
    """Return a team as `initialize` creates it, with the width of `TINY`."""
    values = {"spec": vector_env.spec, "roster": vector_env.roster, "team": TINY["team"]}
    return Team(TeamConfig.model_validate(merge_values(values, sections)))


def create_team(vector_env, **sections):
    """Return an untrained team whose actions and values, unlike a new one's, depend visibly on its inputs."""
    team = create_new_team(vector_env, **merge_values({"team": {"width": 16}}, sections))
    torch.nn.init.normal_(team.action_head.output.weight, std=0.5)
    team.critic.returns.scale.fill_(1)
    return team


def create_segment(team, vector_env, gate=None, episode_count=6, seed=0):
    communication = CommunicationConfig(gate or gates.create_random_gate(0.4))
    return record_episodes(team, vector_env, communication, episode_count, seed)


def create_trainer(team, vector_env, gate="always", budget=1.0, gain=None, seed=0, advantages=None, **train):
    """Give `team` the gate, and return its trainer. `train` overrides the training parameters of `TINY`."""
    team.set_gate(gate, budget, gain or {"threshold": "regret", "sampled": "value"}.get(gate))
    train = TrainParams(**merge_values(TINY["train"], train))
    return Trainer(team, vector_env, train, AdvantageParams(**advantages or {}), budget, seed)


def run_iterations(trainer, iteration_count, *callbacks):
    """Run exactly `iteration_count` iterations of an unfinished schedule, and return their reports."""
    trainer.run(TrainingData(10**5), [*callbacks, lambda iteration, metrics: iteration + 1 == iteration_count])
    return trainer.reports


def train_team(team, vector_env, steps, gate="always", budget=1.0, **arguments):
    """Train `team` for `steps` fresh steps, without the stages. `arguments` are those of `create_trainer`."""
    create_trainer(team, vector_env, gate, budget, **arguments).run(TrainingData(steps))
    return team


def measure_return(team, vector_env, gate=None):
    """Return the mean over 300 greedy episodes, by default under the team's own gate."""
    metrics = run_episodes(team, vector_env, CommunicationConfig(gate or team.gate), 300, 1, greedy=True)
    return float(metrics["return"].mean())

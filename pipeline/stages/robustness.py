"""Run the final team under loss, delay, failed radios, kept memory and other team sizes."""

from pathlib import Path

import click

from pipeline.analysis.results import read_metrics, select_final_round, write_robustness
from pipeline.analysis.robustness import RobustnessTest, compute_episode_count
from pipeline.analysis.runner import EpisodeRunner
from pipeline.config.loading import load_params
from pipeline.envs.registry import create_vector_env
from pipeline.runtime import configure_process
from pipeline.stages._common import create_progress_bar
from pipeline.storage import layout
from pipeline.storage.teams import read_team_for


@click.command()
def robustness() -> None:
    """Run the last communicating round's team, without retraining, under conditions that deployment may bring.

    They are packet loss, delay, failed radios, no reset between episodes, and other team sizes.
    Writes data/robustness/robustness.json, which the report shows.
    """
    params = load_params()
    name, device = select_final_round(params.rounds), configure_process(params.device)
    metrics, overrides = read_metrics(name), params.evaluate.env_options
    vector_env = create_vector_env(params.env, overrides, "evaluate.env_options", workers=params.workers)
    team = read_team_for(vector_env.spec, layout.TEAMS / name, device)
    with create_progress_bar(f"robustness {name}", "run") as progress_bar:
        runner = EpisodeRunner(team, vector_env, params, Path(params.rounds[name].logs), progress_bar.update)
        runner.greedy, runner.episode_count = metrics["about"]["greedy"], compute_episode_count(metrics)
        content = RobustnessTest(runner).run_conditions()
    with layout.write_output(layout.ROBUSTNESS) as directory:
        write_robustness({"round": name, "evaluation": metrics["checksums"]} | content, directory)

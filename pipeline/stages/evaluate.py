"""Run a team on held-out episodes, with controls."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from pipeline.analysis.controls import Evaluation
from pipeline.analysis.frames import record_frames
from pipeline.analysis.imagination import measure_model_accuracy, record_imagined_rollouts
from pipeline.analysis.replay import MAX_REPLAY_STEPS, create_replay
from pipeline.analysis.results import write_metrics
from pipeline.analysis.runner import EpisodeRunner
from pipeline.config.loading import load_params
from pipeline.envs.registry import create_vector_env
from pipeline.runtime import configure_process
from pipeline.stages._common import create_progress_bar, round_argument
from pipeline.storage import layout
from pipeline.storage.teams import CONFIG, LEARNING, WEIGHTS, read_history, read_team_for, write_csv
from pipeline.training.episodes import compute_episode_batch_size


@click.command()
@round_argument
def evaluate(name: str) -> None:
    """Run ROUND's team on evaluate.episodes that no training has seen.

    The same episodes are run muted, with each role muted, always sending, sending as many messages at random, and
    with the messages of other episodes. Without a simulator, the actions are compared with held-out logs.
    Writes data/results/ROUND.
    """
    params, source = load_params(), layout.TEAMS / name
    log_path, device = Path(params.get_round(name).logs), configure_process(params.device)
    env_arguments = params.env, params.evaluate.env_options, "evaluate.env_options"
    vector_env = create_vector_env(*env_arguments, workers=params.workers)
    team, env = read_team_for(vector_env.spec, source, device), vector_env.env
    with create_progress_bar(f"evaluate {name}", "run") as progress_bar:
        runner = EpisodeRunner(team, vector_env, params, log_path, progress_bar.update)
        evaluation = Evaluation(runner)
        metrics = evaluation.compute_metrics()
        metrics["team_checksums"] = layout.compute_checksums(source, [CONFIG, WEIGHTS])
        curve = evaluation.curve.list_rows()
    with closing(create_vector_env(*env_arguments, render=True)) as rendered_env:
        replay = _record_replay(runner.replace_env(rendered_env))
    if team.encoder.imagination is not None:
        episode_count = min(runner.subset_count, compute_episode_batch_size(team, vector_env, MAX_REPLAY_STEPS))
        metrics["foresight"] = measure_model_accuracy(team, runner.record_segment(episode_count))
        replay["futures"] = record_imagined_rollouts(team, vector_env, runner.seed) if env.playable else []
    if not env.playable:
        click.echo(f"The team was not played. Its error on held-out logged actions is {metrics['action_error']}.")

    summary = {env.score: metrics[env.score], "messages": metrics["messages_per_episode"]}
    summary |= {key: control[env.score] for key, control in metrics["controls"].items()}
    summary = {key: float(f"{value:.4g}") for key, value in summary.items()}
    with layout.write_output(layout.RESULTS / name) as directory:
        (directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        (directory / "replay.json").write_text(json.dumps(replay))
        write_csv(curve, directory / "curve.csv")
        write_csv(read_history(source), directory / LEARNING)
        evaluation.recorder.write_log(directory / "messages.parquet")
        write_metrics(metrics, directory)


def _record_replay(runner: EpisodeRunner) -> dict[str, Any]:
    segment, vector_env = runner.record_segment(1), runner.vector_env
    replay = create_replay(segment, vector_env.env.scene(), runner.team.config.channel.delay_bounds[0])
    actions = segment.action[: len(replay["senders"]) - 1]
    images = record_frames(vector_env, runner.create_generator("env"), actions) if vector_env.env.playable else []
    return replay | {"names": vector_env.roster.agents, "images": images}

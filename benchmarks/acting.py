"""The CPU time of one step: of one exported agent, and of a whole team in `load_team().act`.

The teams are untrained, with the default params. Their learned gates always open, which is the slowest case.
"""

import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline import load_team
from pipeline.config.schema import EnvParams
from pipeline.deploy.agent_runtime import AgentRuntime
from pipeline.deploy.onnx_export import export_team
from pipeline.envs.registry import create_vector_env
from pipeline.models.team import Team, TeamConfig
from pipeline.storage.teams import save_team

AGENT_COUNTS, OBSERVATION_WIDTHS = (5, 50), (38, 380)  # the default task's, and ten times that


def measure_milliseconds(run_step: Callable[[], object], step_count: int) -> float:
    durations = timeit.repeat(run_step, timer=time.process_time, number=step_count, repeat=21)
    return 1000 * statistics.median(durations) / step_count


def save_and_export_team(width: int, directory: Path) -> None:
    vector_env = create_vector_env(EnvParams(id="predator_prey", options={"size": (width - 18) // 2}))
    team = Team(TeamConfig(spec=vector_env.spec, roster=vector_env.roster))
    team.set_gate("threshold", gain="regret")
    export_team(team, {"greedy": False}, directory)
    save_team(team, [], directory)


def measure_size(agent_count: int, width: int, directory: Path) -> tuple[float, float]:
    """Return the milliseconds of an agent that receives a packet from each teammate, and of the team."""
    agent, live_team = AgentRuntime(directory), load_team(directory)
    observations = np.random.default_rng(0).random((agent_count, width), np.float32)
    packets = [(sender, bytes([sender] * agent.payload_size), 0) for sender in range(1, agent_count)]
    return (
        measure_milliseconds(lambda: (agent.create_packet(observations[0]), agent.select_action(packets)), 100),
        measure_milliseconds(lambda: live_team.act(observations), 10),
    )


if __name__ == "__main__":
    print("agents  width  exported agent  load_team().act")
    for width in OBSERVATION_WIDTHS:
        with tempfile.TemporaryDirectory() as directory:
            save_and_export_team(width, Path(directory))
            for agent_count in AGENT_COUNTS:
                agent_duration, team_duration = measure_size(agent_count, width, Path(directory))
                print(f"{agent_count:>6}  {width:>5}  {agent_duration:>11.3f} ms  {team_duration:>12.2f} ms")

"""Runs an export on the task in params.yaml, with a process for each agent and UDP between them."""

import json
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from gymnasium import spaces
from radio import TIMEOUT_SECONDS, Relay, open_socket
from robot import RESET, write_value

from pipeline.analysis.statistics import estimate_mean
from pipeline.communication.link_model import compute_reachability
from pipeline.config.loading import load_params
from pipeline.envs.contract import View
from pipeline.envs.registry import create_vector_env
from pipeline.envs.spaces import get_id_ranges, is_continuous, iterate_leaves, list_children
from pipeline.envs.text import unpack_texts
from pipeline.envs.values import stack_values
from pipeline.envs.vector_env import VectorEnv
from pipeline.errors import ParleyError
from pipeline.runtime import configure_process, create_generator, derive_seed
from pipeline.storage.layout import read_versioned


class RobotProcess:
    """Converts between one agent's own spaces and the simulator's tensors, which cover all roles."""

    def __init__(self, process: subprocess.Popen, slot: int, role: Any, columns: dict[str, Any]) -> None:
        self.process, self.slot, self.columns = process, slot, columns
        self.observation_space, self.action_space = role.observation_space.build(), role.action_space.build()

    def send_observation(self, view: View) -> None:
        mask = None if view.mask is None else view.mask[0, self.slot, self.columns["mask_columns"]].numpy()
        observation = self._nest_fields(view, self.observation_space, self.columns["prefix"])
        write_value((observation, mask), self.process.stdin)

    def receive_action(self, row: torch.Tensor) -> None:
        """Write the action to the role's columns of `row`: the choices, then the numbers."""
        tree = stack_values(self.action_space, [pickle.load(self.process.stdout)], "action")
        choices, numbers = [], []
        for _, space, values in iterate_leaves(self.action_space, "action", tree):
            if is_continuous(space):
                numbers += values.ravel().tolist()
            else:
                choices += (values.numpy() - get_id_ranges(space)[1]).ravel().tolist()
        row[self.columns["action_columns"]] = torch.tensor(choices + numbers, dtype=row.dtype)

    def _nest_fields(self, view: View, space: spaces.Space, name: str) -> Any:
        if (children := list_children(space)) is None:
            values = view.observation[name][:, self.slot]
            return unpack_texts(values)[0] if isinstance(space, spaces.Text) else values[0].numpy()
        parts = {key: self._nest_fields(view, child, f"{name}.{key}") for key, child in children}
        return (int(parts["index"]), parts[int(parts["index"])]) if isinstance(space, spaces.OneOf) else parts


@contextmanager
def start_process() -> Iterator[subprocess.Popen]:
    """On exit, close the process's stdin, which ends it. Kill it after an error or a timeout."""
    command = [sys.executable, "-B", Path(__file__).with_name("robot.py")]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    try:
        yield process
        process.communicate(timeout=TIMEOUT_SECONDS)
        if process.returncode:
            raise ParleyError(f"a robot's process ended with the exit code {process.returncode}")
    finally:
        process.kill()
        with suppress(BrokenPipeError), process:  # closes the pipes, and waits
            pass


def run_episode(vector_env: VectorEnv, robots: list[RobotProcess], relay: Relay, generator: torch.Generator) -> float:
    """Return the score."""
    view = vector_env.reset(1, generator)
    continues = torch.zeros_like(view.alive)
    while True:
        agents = view.alive[0].nonzero()[:, 0].tolist()
        for slot in agents:
            if not continues[0, slot]:
                write_value(RESET, robots[slot].process.stdin)
                relay.discard_packets(slot)
            robots[slot].send_observation(view)
        reachable = compute_reachability(view, relay.link["range"])
        relay.forward_step(agents, None if reachable is None else reachable[0].tolist())
        actions = torch.zeros(*view.alive.shape, vector_env.spec.actions.size)
        for slot in agents:
            robots[slot].receive_action(actions[0, slot])
        transition = vector_env.step(actions)
        if transition.finished.item():
            return transition.metrics[vector_env.env.score].item()
        view, continues = transition.view, view.alive & ~(transition.terminated | transition.truncated)


def run_team(
    directory: Path, manifest: dict[str, Any], vector_env: VectorEnv, episode_count: int, seed: int
) -> tuple[np.ndarray, int]:
    """Return each episode's score, and the number of broadcasts."""
    roster, robots = vector_env.roster, []
    with ExitStack() as stack:
        udp_socket = stack.enter_context(open_socket())
        for slot, role in enumerate(roster.find_roles(roster.agents)):
            process = stack.enter_context(start_process())
            arguments = str(directory), role, derive_seed(seed, "robot", slot), udp_socket.getsockname()
            write_value(arguments, process.stdin)
            robots.append(RobotProcess(process, slot, roster.roles[role], manifest["roles"][role]))
        addresses = [pickle.load(robot.process.stdout) for robot in robots]
        relay = Relay(udp_socket, addresses, manifest["link"], derive_seed(seed, "relay"))
        generator = create_generator(torch.device("cpu"), seed, "udp")
        scores = [run_episode(vector_env, robots, relay, generator) for _ in range(episode_count)]
    return np.array(scores), relay.broadcast_count


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(exists=True, path_type=Path), default="data/export/gated")
@click.option("--episodes", "episode_count", type=click.IntRange(min=2), default=500, show_default=True)
@click.option("--drop", type=click.FloatRange(0, 1), help="The probability of loss.  [default: the manifest's]")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
def main(directory: Path, episode_count: int, drop: float | None, seed: int) -> None:
    try:
        configure_process("cpu")
        _, manifest = read_versioned(directory / "manifest.json", "export", 2)
        if not (directory / "agent_runtime.py").exists():
            raise ParleyError(f"{directory} has no agent_runtime.py, which requires channel.protocol: broadcast")
        manifest["link"] |= {} if drop is None else {"drop": drop}
        params = load_params()
        vector_env = create_vector_env(params.env, params.evaluate.env_options, "evaluate.env_options")
        spec = json.loads(vector_env.spec.model_dump_json())
        if not vector_env.env.playable or any(spec[key] != manifest[key] for key in ("fields", "actions")):
            raise ParleyError(f"env in params.yaml must be a simulator of the task of {directory}")
        scores, broadcast_count = run_team(directory, manifest, vector_env, episode_count, seed)
    except (ParleyError, TimeoutError) as error:
        raise click.ClickException(str(error)) from None
    except (EOFError, BrokenPipeError):
        raise click.ClickException("a robot's process ended early; its error is above") from None
    echo_score("udp", vector_env.env.score, estimate_mean(scores), broadcast_count / episode_count)
    if score := manifest["score"]:
        echo_score("evaluate", score["metric"], (score["value"], *score["ci95"]), score["messages_per_episode"])


def echo_score(label: str, metric: str, estimate: Any, message_count: float) -> None:
    value, low, high = np.array(estimate, float)
    click.echo(f"{label:<9} {metric} {value:.4g} [{low:.4g}, {high:.4g}], {message_count:.3g} messages an episode")


if __name__ == "__main__":
    main()

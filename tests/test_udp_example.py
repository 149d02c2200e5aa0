"""examples/udp: an exported team as one process for each agent, with datagrams on loopback."""

import json
import re
import shutil
import sys
from contextlib import ExitStack, chdir
from importlib import import_module
from unittest.mock import patch

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from tests.helpers import ROOT

EXAMPLE_DIRECTORY = ROOT / "examples/udp"
PERFECT_LINK = {"delay_steps": 0, "drop": 0.0, "max_senders": None}


def import_example(name):
    with patch.object(sys, "path", [str(EXAMPLE_DIRECTORY), *sys.path]):
        return import_module(name)


@pytest.fixture(scope="module")
def exported(finished, tmp_path_factory):
    project = finished.copy(tmp_path_factory.mktemp("exported"))
    project.run("export")
    return project


def run_simulation(project, *arguments):
    """Assert that no robot's process is left."""
    children = set(psutil.Process().children())
    with chdir(project.path):
        result = CliRunner().invoke(import_example("simulate").main, arguments, catch_exceptions=False)
    assert set(psutil.Process().children()) <= children
    return result


def read_intervals(result):
    assert result.exit_code == 0, result.output
    rows = re.findall(r"(\w+) +return \S+ \[(\S+), (\S+)\]", result.output)
    return {label: (float(low), float(high)) for label, low, high in rows}


def test_score_agrees_with_evaluate_unless_the_relay_drops_everything(exported, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('a robot has no torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    metrics = exported.read_metrics("gated")
    intervals = read_intervals(run_simulation(exported, "--episodes", "60"))
    (low, high), (expected_low, expected_high) = intervals["udp"], metrics["ci95"]["return"]
    assert intervals["evaluate"] == pytest.approx((expected_low, expected_high), abs=1e-3)
    assert low <= expected_high and expected_low <= high
    assert read_intervals(run_simulation(exported, "--episodes", "30", "--drop", "1"))["udp"][1] < min(
        low, expected_low
    )


def test_manual_shows_the_loop_that_each_robot_runs():
    page = (ROOT / "docs/deployment.md").read_text()
    assert f"```python\n{(EXAMPLE_DIRECTORY / 'robot_loop.py').read_text()}```" in page


def test_failed_robot_or_other_task_ends_the_simulation_with_an_error(exported, tmp_path):
    directory = shutil.copytree(exported.path / "data/export/gated", tmp_path / "export")
    (directory / "agent_runtime.py").write_text("raise SystemExit(1)")
    assert "a robot's process ended early" in run_simulation(exported, str(directory)).output
    manifest = json.loads((directory / "manifest.json").read_bytes())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"fields": {}}))
    assert "must be a simulator of the task" in run_simulation(exported, str(directory)).output


def relay_packets(step_count, reachable=None, **link):
    """Three agents broadcast the step's number. Return `(receiver, sender, age)` of each step's packets."""
    module, steps = import_example("radio"), []
    with ExitStack() as stack:
        relay_socket, *sockets = (stack.enter_context(module.open_socket()) for _ in range(4))
        relay = module.Relay(relay_socket, [own.getsockname() for own in sockets], PERFECT_LINK | link, 0)
        for step in range(step_count):
            for own in sockets:
                own.sendto(bytes([step]), relay_socket.getsockname())
                own.sendto(module.END_OF_STEP, relay_socket.getsockname())
            relay.forward_step(range(3), reachable)
            steps.append([])
            for receiver, own in enumerate(sockets):
                while datagram := own.recv(16):
                    sender, age = module.HEADER.unpack_from(datagram)
                    assert datagram[module.HEADER.size :] == bytes([step - age]) and sender != receiver
                    steps[-1].append((receiver, sender, age))
        relay_socket.settimeout(0.01)
        with pytest.raises(TimeoutError, match=r"radios of agents \[1\] did not answer"):
            relay.forward_step([1])
    return steps


def test_relay_applies_delay_loss_collisions_and_range():
    assert [len(packets) for packets in relay_packets(4, delay_steps=2)] == [0, 0, 6, 6]
    ages = [age for packets in relay_packets(200, delay_steps=[1, 3], drop=0.25) for *_, age in packets]
    assert np.bincount(ages) / 1200 == pytest.approx([0, 0.25, 0.25, 0.25], abs=0.04)
    senders = [{sender for _, sender, _ in packets} for packets in relay_packets(20, max_senders=1)]
    assert set(map(len, senders)) == {1} and set.union(*senders) == {0, 1, 2}
    reachable = [[True, True, False], [True, True, False], [False, False, True]]
    assert relay_packets(1, reachable) == [[(0, 1, 0), (1, 0, 0)]]
    assert set(map(len, relay_packets(20, reachable, max_senders=1))) == {1}  # agent 2 collides with no other

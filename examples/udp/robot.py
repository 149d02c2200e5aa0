"""One agent's process, without torch. `simulate.py` is its sensors and motors, through stdin and stdout.

The process ends when its stdin closes, so it cannot outlive the simulator.
"""

import pickle
import sys
from typing import Any

from radio import Address, Radio, open_socket

RESET = "reset"


class SimulatedRobot:
    """Reads `RESET` or `(observation, action_mask)`, and writes actions."""

    def __init__(self, radio_address: Address) -> None:
        self.radio_address, self.action_mask = radio_address, None
        self.is_registered, self.is_connected = False, True

    def wait_for_episode(self) -> bool:
        if not self.is_registered:  # tells the simulator that the agent has loaded
            write_value(self.radio_address, sys.stdout.buffer)
            self.is_registered = True
        return self.is_connected

    def read_observation(self) -> Any:
        """Return None at the end of an episode."""
        try:
            command = pickle.load(sys.stdin.buffer)
        except EOFError:
            self.is_connected = False
            return None
        if command == RESET:
            return None
        observation, self.action_mask = command
        return observation

    def apply_action(self, action: Any) -> None:
        write_value(action, sys.stdout.buffer)


def write_value(value: Any, pipe: Any) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def main() -> None:
    export_directory, role, seed, relay_address = pickle.load(sys.stdin.buffer)
    sys.path.insert(0, export_directory)  # for its agent_runtime.py
    from robot_loop import run_robot

    with open_socket() as udp_socket:
        robot, radio = SimulatedRobot(udp_socket.getsockname()), Radio(udp_socket, relay_address)
        run_robot(robot, radio, export_directory, role, seed)


if __name__ == "__main__":
    main()

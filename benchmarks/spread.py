"""The throughput workloads on `simple_spread`, and each library's settings for them.

`python -m benchmarks.spread WORKLOAD` prints Parley's throughput. With `--in-process`, it trains in the calling
process and prints every iteration, for a profiler.
"""

import argparse
from typing import Any, NamedTuple

from benchmarks.runs import run_trainer

EPISODE_STEPS, EPOCHS, MINIBATCHES = 25, 4, 4
LEARNING_RATE, GAMMA, TRACE_DECAY = 0.001, 0.9, 0.9
PEER_WIDTH = 64


class Workload(NamedTuple):
    peer: str
    agent_count: int
    num_envs: int
    has_memory: bool
    width: int
    """Parley's team.width, at which it trains about as many weights as the peer."""
    iteration_count: int
    peer_iteration_count: int

    @property
    def batch_steps(self) -> int:
        return self.num_envs * EPISODE_STEPS


WORKLOADS = {
    "feed_forward": Workload("jaxmarl", 3, 256, False, 48, 60, 60),
    "recurrent": Workload("jaxmarl", 3, 256, True, 58, 30, 30),
    "large_team": Workload("jaxmarl", 50, 32, False, 56, 15, 15),
    "recurrent_4096": Workload("jaxmarl", 3, 4096, True, 58, 100, 100),
    "spread_3": Workload("benchmarl", 3, 256, False, 47, 60, 30),
    "spread_50": Workload("benchmarl", 50, 32, False, 55, 15, 3),
    "spread_3_4096": Workload("benchmarl", 3, 4096, False, 47, 100, 30),
}


def create_parley_settings(workload: Workload, device: str) -> dict[str, Any]:
    # JaxMARL's observations have mpe2's speech slots, and VMAS's do not.
    options = {"agents": workload.agent_count, "max_steps": EPISODE_STEPS, "speech_slots": workload.peer == "jaxmarl"}
    changes = {
        "device": device,
        "env": {"id": "spread", "options": options},
        "team": {"width": workload.width, "memory": workload.has_memory, "critic": "local"},
        "channel": {"message_bits": 1, "kind": "relay"},
        "advantages": {"gamma": GAMMA, "trace_decay": TRACE_DECAY, "credit": "individual"},
        "train": {
            "num_envs": workload.num_envs,
            "segment_length": EPISODE_STEPS + 1,  # the row in which an episode is reset is timed, but is not a step
            "epochs": EPOCHS,
            "minibatches": MINIBATCHES,
            "optimizer": "adam",
            "lr": LEARNING_RATE,
            "prediction": 0,
            "entropy_floor": 0,
        },
    }
    return {"step_count": workload.iteration_count * workload.batch_steps, "changes": changes}


def create_jaxmarl_settings(workload: Workload, device: str) -> dict[str, Any]:
    changes = {
        "ENV_KWARGS": {"num_agents": workload.agent_count, "num_landmarks": workload.agent_count},
        "TOTAL_TIMESTEPS": workload.peer_iteration_count * workload.batch_steps,
        "NUM_ENVS": workload.num_envs,
        "NUM_STEPS": EPISODE_STEPS,
        "UPDATE_EPOCHS": EPOCHS,
        "NUM_MINIBATCHES": MINIBATCHES,
        "LR": LEARNING_RATE,
        "GAMMA": GAMMA,
        "GAE_LAMBDA": TRACE_DECAY,
        "FC_DIM_SIZE": PEER_WIDTH,
        "GRU_HIDDEN_DIM": PEER_WIDTH,
    }
    return {"network": "rnn" if workload.has_memory else "ff", "device": device, "changes": changes}


def create_benchmarl_settings(workload: Workload, device: str) -> dict[str, Any]:
    changes = {
        "max_n_frames": workload.peer_iteration_count * workload.batch_steps,
        "on_policy_n_envs_per_worker": workload.num_envs,
        "on_policy_collected_frames_per_batch": workload.batch_steps,
        "on_policy_n_minibatch_iters": EPOCHS,
        "on_policy_minibatch_size": workload.batch_steps // MINIBATCHES,
        "lr": LEARNING_RATE,
        "gamma": GAMMA,
        "prefer_continuous_actions": False,
    }
    return {
        "algorithm": "ippo",
        "scenario": "simple_spread",
        "options": {"max_steps": EPISODE_STEPS, "n_agents": workload.agent_count},
        "device": device,
        "changes": changes,
        "layers": [PEER_WIDTH, PEER_WIDTH],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--iterations", type=int)
    parser.add_argument("--in-process", action="store_true")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    workload = workload._replace(iteration_count=arguments.iterations or workload.iteration_count)
    settings = create_parley_settings(workload, arguments.device)
    if arguments.in_process:
        from benchmarks.trainers.parley import train_team  # imports torch

        train_team(**settings)
    else:
        print(run_trainer("parley", settings).summarize(workload.batch_steps))


if __name__ == "__main__":
    main()

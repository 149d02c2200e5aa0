"""Imagining 256 different states in one batch, against a plain loop over states and actions."""

import timeit

import torch

from pipeline.config.presets import read_preset
from pipeline.config.schema import Params
from pipeline.envs.registry import create_vector_env
from pipeline.models.imagination.deduplication import select_observations
from pipeline.models.team import Team, TeamConfig
from pipeline.runtime import configure_process

STATE_COUNT = 256


@torch.no_grad()
def main() -> None:
    configure_process("cpu")
    params = Params.model_validate(read_preset("imagination"))
    vector_env = create_vector_env(params.env)
    encoder, view = (
        Team(TeamConfig.create(vector_env, params)).encoder,
        vector_env.reset(STATE_COUNT, torch.Generator()),
    )
    states = encoder.tokenize_texts({name: field[:, 0] for name, field in view.observation.items()})
    imagination, rows = encoder.imagination, torch.arange(STATE_COUNT)

    def run_loop() -> None:
        for row in rows:
            for action in torch.arange(imagination.action_count):
                observation = select_observations(states, row[None])
                for depth in range(imagination.depth):
                    observation = imagination.model(observation, None if depth else action[None])[1].observation

    batched = min(timeit.repeat(lambda: imagination.imagine(states, rows), number=1, repeat=10))
    looped = min(timeit.repeat(run_loop, number=1, repeat=2))
    print(f"batched {batched * 1000:.0f} ms, looped {looped * 1000:.0f} ms: {looped / batched:.0f} times as fast")


if __name__ == "__main__":
    main()

"""What two workers gain on a slow Python environment, once they have started."""

import time

from pipeline.config.presets import read_preset
from pipeline.config.schema import Params
from pipeline.envs.registry import create_vector_env
from pipeline.models.team import Team, TeamConfig
from pipeline.runtime import configure_process
from pipeline.training.collector import Collector, compute_num_envs
from pipeline.workers.pool import open_pool

ENV, REPEAT_COUNT = {"id": "mpe2.simple_spread_v4:parallel_env"}, 3
SETTINGS = {"one core": ("local", 1), "local": ("local", 2), "processes": ("processes", 2), "ray": ("ray", 2)}


def main() -> None:
    seconds, device = {}, configure_process("cpu")
    for name, (engine, worker_count) in SETTINGS.items():
        params = Params.model_validate(read_preset("spread") | {"env": ENV, "engine": engine, "workers": worker_count})
        vector_env, timestamps = create_vector_env(params.env, workers=worker_count), [time.perf_counter()]
        team = Team(TeamConfig.create(vector_env, params)).to(device)
        team.set_gate("always")
        with open_pool(params, params.get_round("open"), team, vector_env) as pool:
            source = pool or Collector(team, vector_env, compute_num_envs(params.train, vector_env), autoreset=True)
            source.reset(0, stagger=False)
            for _ in range(1 + REPEAT_COUNT):
                source.collect_segment(params.train.segment_length)
                timestamps.append(time.perf_counter())
        seconds[name] = (timestamps[-1] - timestamps[1]) / REPEAT_COUNT
        print(
            f"{name:<10}{seconds[name]:5.2f} s a batch, {seconds['one core'] / seconds[name]:.2f} times one core; "
            f"the first, with start-up, {timestamps[1] - timestamps[0]:.1f} s"
        )


if __name__ == "__main__":
    main()

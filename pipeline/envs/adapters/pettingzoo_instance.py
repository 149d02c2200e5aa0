"""Gives an AEC environment PettingZoo's parallel API."""

from collections import defaultdict
from typing import Any

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel, aec_to_parallel_wrapper

from pipeline.errors import ParleyError


class AecInstance(aec_to_parallel_wrapper):
    """Reads rewards through `last()`. PettingZoo's converter omits those paid at reset or when an agent is removed."""

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.prepaid: dict[Any, Any] = {}  # already reported, but still included in an agent's next `last()`
        self.accumulates = False
        return super().reset(seed, options)

    def step(self, actions: dict[Any, Any]) -> Any:
        env, pending = self.aec_env, dict(actions)
        rewards: dict[Any, Any] = defaultdict(float)
        observations, terminations, truncations, infos = {}, {}, {}, {}

        def record(agents: list[Any]) -> None:
            for agent in agents:
                if agent not in observations:
                    observations[agent], infos[agent] = env.observe(agent), env.infos.get(agent)
                terminations[agent], truncations[agent] = env.terminations[agent], env.truncations[agent]

        while env.agents:
            agent, (_, reward, terminated, truncated, _) = env.agent_selection, env.last(observe=False)
            if terminated or truncated:
                record([agent] if pending else env.agents)
            elif agent not in pending:
                break
            rewards[agent] += reward - self.prepaid.pop(agent, 0)
            env._cumulative_rewards[agent], action = 0, pending.pop(agent, None)
            env.step(None if terminated or truncated else action)
        if skipped := [agent for agent in pending if agent in env.agents]:
            raise ParleyError(f"env.id: {skipped[0]} had no turn in a cycle, and Parley's agents act simultaneously")
        record(env.agents)
        for agent in env.agents:
            rewards[agent] += (reward := env._cumulative_rewards[agent]) - self.prepaid.get(agent, 0)
            self.prepaid[agent] = np.copy(reward)
        self.accumulates = self.accumulates or any(map(np.any, [*rewards.values(), *self.prepaid.values()]))
        if not self.accumulates and any(map(np.any, env.rewards.values())):
            raise ParleyError("env.id: its rewards never reach last(); call _accumulate_rewards() in its step")
        self.agents = [agent for agent in env.agents if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, infos


def convert_to_parallel(env: Any) -> Any:
    if not isinstance(env, AECEnv):
        return env
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        raise ParleyError("env.id: its agents take turns (is_parallelizable is not set), and Parley's act together")
    parallel = aec_to_parallel(env)  # unwraps an environment that was converted from a parallel one
    return AecInstance(env) if isinstance(parallel, aec_to_parallel_wrapper) else parallel

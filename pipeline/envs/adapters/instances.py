"""Steps Python objects with PettingZoo's parallel API. Worker processes import this module, so it needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.envs.adapters.info_metrics import VIEW_KEYS, read_info_values
from pipeline.envs.seeding import seed_global_generators
from pipeline.errors import ParleyError

RESULT_NAMES = {"reset": ("observation", "info"), "step": ("observation", "reward", "terminated", "truncated", "info")}


class InstanceConfig(NamedTuple):
    create_instance: Callable[[], Any]
    names: list[Any]
    """Of the agents, in the order of their slots."""
    state_size: int


class InstanceResult(NamedTuple):
    """One copy after a reset or a step. Each list has an entry for each agent's slot."""

    observations: dict[Any, Any]
    """Of the agents that are alive, or were truncated in this step."""
    infos: dict[Any, Any]
    state: np.ndarray | None
    alive: list[bool]
    reward: list[float]
    terminated: list[bool]
    truncated: list[bool]
    info_values: dict[str, list[float]] | None
    """None before the last step of an episode."""


class InstanceRunner:
    """Seeds the global generators before each call, so that a copy does not depend on the others in its process."""

    def __init__(self, instance: Any, config: InstanceConfig) -> None:
        self.instance, self.names, self.state_size = instance, config.names, config.state_size
        self.slots = {name: slot for slot, name in enumerate(self.names)}

    def reset(self, seed: int, max_steps: int | None) -> InstanceResult:
        self.seed, self.max_steps, self.step_count = seed, max_steps, 0
        self.final_infos: dict[Any, Any] = {}  # of the agents that have left
        seed_global_generators(seed)
        observations, infos = require_results(self.instance.reset(seed=seed), "reset")
        self.alive, unset = self._find_listed(), [False] * len(self.names)
        view = self._select_view(observations, infos or {}, self.alive)
        return InstanceResult(*view, self.alive, [0.0] * len(self.names), unset, unset, None)

    def step(self, actions: dict[Any, Any]) -> InstanceResult:
        self.step_count += 1
        seed_global_generators(hash((self.seed, self.step_count)) % 2**32)
        observations, rewards, terminations, truncations, infos = require_results(self.instance.step(actions), "step")
        infos, acted, listed = infos or {}, self.alive, self._find_listed()
        self.alive, terminated, truncated, observed = [], [], [], []
        for name, has_acted, is_listed in zip(self.names, acted, listed, strict=True):
            is_terminated, is_truncated = bool(terminations.get(name)), bool(truncations.get(name))
            is_alive = is_listed and not (is_terminated or is_truncated)
            if has_acted and not is_alive:
                is_terminated |= not is_truncated  # an agent that leaves without a flag has no final observation
                self.final_infos[name] = infos.get(name)
            self.alive.append(is_alive)
            terminated.append(is_terminated)
            truncated.append(is_truncated)
            observed.append(is_alive or (has_acted and not is_terminated))
        is_last_step = self.step_count == self.max_steps or not any(self.alive)
        info_values = read_info_values({**self.final_infos, **infos}, self.names) if is_last_step else None
        view = self._select_view(observations, infos, observed)
        return InstanceResult(*view, self.alive, self._list_rewards(rewards), terminated, truncated, info_values)

    def _select_view(self, observations: Any, infos: Any, observed: list[bool]) -> tuple[Any, Any, np.ndarray | None]:
        """Keep only what a `View` needs. The rest of an info may be large, or impossible to pickle."""
        selected, selected_infos = {}, {}
        for name, is_observed in zip(self.names, observed, strict=True):
            if is_observed:
                if name not in observations:
                    raise ParleyError(f"env.id: {name} is in env.agents or was truncated, and has no observation")
                selected[name] = observations[name]
                if isinstance(info := infos.get(name), Mapping) and info:
                    selected_infos[name] = {key: info[key] for key in VIEW_KEYS if key in info}
        return selected, selected_infos, self._read_state() if selected and self.state_size else None

    def _read_state(self) -> np.ndarray | None:
        """If `state()` fails after the last step, truncated agents bootstrap from the previous state."""
        try:
            if len(state := read_state(self.instance)) != self.state_size:
                raise ParleyError(
                    f"env.state: set it to false; state() has {len(state)} numbers after {self.state_size}"
                )
        except ParleyError:
            if any(self.alive):
                raise
            return None
        return state

    def _list_rewards(self, rewards: Mapping[Any, Any]) -> list[float]:
        row = [0.0] * len(self.names)
        for name, value in rewards.items():
            if not isinstance(value, (float, int)):
                if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
                    raise ParleyError(f"env.id: the reward of {name!r} must be one number, not {value!r:.60}")
                value = array.item()
            if value:
                row[self._get_slot(name, "received a reward")] = float(value)
        return row

    def _find_listed(self) -> list[bool]:
        listed = [False] * len(self.names)
        for name in self.instance.agents:
            listed[self._get_slot(name, "is in env.agents")] = True
        return listed

    def _get_slot(self, name: Any, event: str) -> int:
        if name not in self.slots:
            raise ParleyError(f"env.id: {name!r} {event}, and is not in possible_agents")
        return self.slots[name]


class InstanceGroup:
    """The copies in one process. `create`, `reset` and `step` take a copy's index and one argument."""

    def __init__(self, config: InstanceConfig) -> None:
        self.config = config
        self.runners: dict[int, InstanceRunner] = {}

    def create(self, index: int, create_instance: Callable[[], Any] | None) -> None:
        """Replace any existing copy. `create_instance` overrides that of the config."""
        if index in self.runners:
            self.runners.pop(index).instance.close()
        seed_global_generators(index)
        instance, other = (create_instance or self.config.create_instance)(), next(iter(self.runners.values()), None)
        if other and instance.unwrapped is other.instance.unwrapped:
            raise ParleyError("env.id: it returned the same environment twice, and must create one at each call")
        self.runners[index] = InstanceRunner(instance, self.config)

    def reset(self, index: int, arguments: tuple[int, int | None]) -> InstanceResult:
        return self.runners[index].reset(*arguments)

    def step(self, index: int, actions: dict[Any, Any]) -> InstanceResult:
        return self.runners[index].step(actions)

    def close(self) -> None:
        while self.runners:
            self.runners.popitem()[1].instance.close()


def require_results(results: Any, method: str) -> Any:
    """Reject the `results` of an environment's `method` that follows an older API."""
    is_sequence, names = isinstance(results, (tuple, list)), RESULT_NAMES[method]
    if not is_sequence or len(results) != len(names):
        actual = f"{len(results)} values" if is_sequence else f"one {type(results).__name__}"
        raise ParleyError(f"env.id: its {method}() must return ({', '.join(names)}), not {actual}")
    return results


def create_instance(factory: Callable[[], Any], wrap_env: Callable[[Any], Any]) -> Any:
    return wrap_env(factory())


def read_state(instance: Any) -> np.ndarray:
    try:
        return _flatten_state(instance.state())
    except NotImplementedError:
        return np.zeros(0)
    except Exception as error:
        raise ParleyError(f"env.state: set it to false, or fix state(), which fails with {error!r:.200}") from error


def _flatten_state(state: Any) -> np.ndarray:
    if isinstance(state, Mapping):
        state = [state[key] for key in sorted(state)]
    if isinstance(state, tuple | list):
        return np.concatenate([np.zeros(0), *map(_flatten_state, state)])
    return np.zeros(0) if state is None else np.asarray(state, np.float32).ravel()

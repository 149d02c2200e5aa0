"""Wraps an `Env` with validation, a step limit, next-step autoreset and episode metrics."""

import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.config.messages import describe_unknown_key
from pipeline.envs.checks import convert_metrics, flatten_view, require_finite, require_shape
from pipeline.envs.contract import Env, View
from pipeline.envs.roster import Roster
from pipeline.envs.seeding import seed_global_generators
from pipeline.envs.spaces import describe_actions, describe_fields, nest_actions
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.params import MAX_AGENTS, MAX_STEPS
from pipeline.runtime import is_satisfied, uniform

DEFAULT_EPISODE_STEPS = 1000  # an estimate for sizing, which never truncates an episode
NO_CUTOFF = 2**62


class Transition(NamedTuple):
    view: View
    reward: Tensor
    """`[E, A]`. Like `terminated` and `truncated`, it is zero for agents that did not act."""
    terminated: Tensor
    truncated: Tensor
    running: Tensor
    """`[E]`: this was a real environment step."""
    finished: Tensor
    """`[E]`: the entries of `metrics` describe a whole episode."""
    metrics: dict[str, Tensor]
    """`[E]` each. The task's own may be missing while no episode is `finished`."""


class VectorEnv:
    view: View
    """The current flat view."""
    done: Tensor
    """`[E]`: the episode is over and not yet reset, so no agent is alive."""
    step_count: Tensor
    agent_steps: Tensor
    reward_sum: Tensor
    participated: Tensor
    is_probing = False
    is_captured = False
    """In a CUDA graph, a step cannot skip the work that no finished episode requires."""

    def __init__(self, env: Env, name: str, field_kinds: Mapping[str, str], use_state: bool = True) -> None:
        self.env, self.name, self.use_state = env, name, use_state
        self.close = weakref.finalize(self, type(env).close, env)
        if not 1 <= env.agents <= MAX_AGENTS:
            raise ParleyError(f"env.options: {name} has {env.agents:,} agents, and the limit is 1 to {MAX_AGENTS:,}")
        self.has_step_limit = env.max_steps is not None
        if env.max_steps is not None and not 1 <= env.max_steps <= MAX_STEPS:
            raise ParleyError(f"env.max_steps: set it to at most {MAX_STEPS:,}; {name} has {env.max_steps:,} steps")
        self.declared_steps: int | None = getattr(env, "declared_steps", None)
        self.max_steps = int(env.max_steps or self.declared_steps or DEFAULT_EPISODE_STEPS)
        self.can_reset_envs = type(env).reset_envs is not Env.reset_envs
        self.has_static_shapes = env.fixed_shapes and self.can_reset_envs
        self.roster = env.roster or Roster.create_uniform(env.agents, env.observation_space, env.action_space)
        self.spec = Spec(
            fields=describe_fields(env.observation_space, {**env.fields, **field_kinds}),
            actions=describe_actions(env.action_space),
            state_size=env.state_size * use_state,
        )

    def reset(
        self, num_envs: int, generator: torch.Generator, *, autoreset: bool = False, stagger: bool = False
    ) -> View:
        """With `stagger`, each first episode is truncated after a random number of steps, and is not `finished`."""
        self.generator, self.autoreset = generator, autoreset
        seed_global_generators(zlib.crc32(generator.get_state().numpy().tobytes()))
        self._reset_all(num_envs)
        if stagger and autoreset and self.can_reset_envs:
            self.cutoff = 1 + torch.randint(self.max_steps, (num_envs,), generator=generator, device=generator.device)
        return self.view

    def step(self, actions: Tensor) -> Transition:
        """Apply `[E, A, size]` actions. Every agent that stops being alive is terminated or truncated."""
        was_done, running, acted = self.done, ~self.done, self.view.alive
        if self.autoreset and not self.can_reset_envs and was_done.all():
            self._reset_all(len(acted))
            return Transition(self.view, acted.float(), acted, acted, running, running, self._get_own_metrics())

        outcome = self.env.step(nest_actions(self.env.action_space, actions, len(self.spec.actions.branches)))
        for name, shape in {"reward": acted.shape, "terminated": acted.shape, "done": running.shape}.items():
            require_shape(getattr(outcome, name), shape, name, self._locate)
        reward = torch.where(acted, outcome.reward.float(), 0)
        require_finite(reward, "its reward", self._locate)
        self.step_count, self.agent_steps = self.step_count + running, self.agent_steps + acted.sum(1)
        self.reward_sum, self.participated = self.reward_sum + reward.sum(1), self.participated | acted

        finished = running & self._apply_step_limit(outcome.done.bool())
        self.done = was_done | finished | (self.step_count >= self.cutoff)
        is_cut = self.done[:, None] if outcome.truncated is None else self.done[:, None] | outcome.truncated.bool()
        survived = acted & ~outcome.terminated.bool()
        truncated = survived & is_cut
        alive = outcome.view.alive.bool() & ~(self.done[:, None] | truncated)
        terminated = acted & ~(truncated | survived & alive)
        self.view = self._flatten(self._match_parts(outcome.view, alive), alive, alive | truncated)

        if not self.can_reset_envs:
            finished = (self.done.all() & running.any()).repeat(len(acted))
        metrics = self._get_own_metrics()
        if self.is_captured or finished.any():
            metrics |= convert_metrics(self.env.figures(), finished, self.name, not self.env.has_info_metrics)
            self._require_score(metrics)
        if self.autoreset and self.can_reset_envs and (self.is_captured or was_done.any()):
            self._reset_envs(was_done)
        return Transition(self.view, reward, terminated, truncated, running, finished, metrics)

    def describe_step_limit(self) -> str:
        """Say which limit ends an episode: the one that Parley applies, or the environment's own."""
        if self.has_step_limit and self.max_steps <= (self.declared_steps or MAX_STEPS):
            return f"a limit of {self.max_steps:,} steps"
        own = (
            f"the environment's own limit of {self.declared_steps:,} steps"
            if self.declared_steps
            else "no declared step limit"
        )
        return own + (f", which precedes env.max_steps: {self.max_steps:,}" if self.has_step_limit else "")

    def probe_episode(self, generator: torch.Generator) -> None:
        """Step two copies with random actions until one episode ends, to raise now what a later stage would.

        This rejects a task that appears to be endless, and reads the task's metrics.
        """
        self.reset(2, generator)
        self.is_probing = True
        try:
            for _ in range(step_limit := min(MAX_STEPS, 10 * max(self.max_steps, DEFAULT_EPISODE_STEPS))):
                if self.step(self.sample_actions()).finished.any():
                    return
        finally:
            self.is_probing = False
        raise ParleyError(f"env.max_steps: set it, since no episode of {self.name} ended within {step_limit:,} steps")

    def sample_actions(self) -> Tensor:
        """Return uniformly random actions that the current masks allow. An unbounded entry lies in [-1, 1]."""
        actions, mask, branches = self.spec.actions, self.view.mask, [*self.spec.actions.branches]
        noise = uniform(self.generator, *self.view.alive.shape, actions.mask_size)
        *scores, values = noise.split([*branches, len(actions.low)], 2)
        masks = [1] * len(scores) if mask is None or not branches else mask[..., : sum(branches)].split(branches, 2)
        choices = [
            ((1 + score) * allowed).argmax(2, keepdim=True) for score, allowed in zip(scores, masks, strict=True)
        ]
        low, high = bounds = torch.tensor([actions.low, actions.high], device=noise.device)
        values = torch.where(bounds.isfinite().all(0), low.lerp(high, values), 2 * values - 1).clamp(low, high)
        return torch.cat([*choices, values], 2)

    def _require_score(self, metrics: dict[str, Tensor]) -> None:
        """After `probe_episode` has found the score in an `info`, it may be missing there like any other key."""
        score, names = self.env.score, [name for name in metrics if name != "agent_steps"]
        if score not in names:
            if self.is_probing or not self.env.has_info_metrics:
                raise ParleyError(f"{self.name}: env.score or Env.score: {describe_unknown_key(score, names)}")
            metrics[score] = torch.zeros_like(self.reward_sum)

    def _reset_all(self, num_envs: int) -> None:
        device = self.generator.device
        self.done = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self.step_count, self.agent_steps, self.reward_sum = (torch.zeros(num_envs, device=device) for _ in range(3))
        self.participated = torch.zeros(num_envs, self.env.agents, dtype=torch.bool, device=device)
        view = self.env.reset(num_envs, self.generator)
        require_shape(view.alive, self.participated.shape, "alive", self._locate)
        state_size = 0 if view.state is None else view.state.shape[-1]
        if self.use_state and state_size != self.spec.state_size:
            raise ParleyError(
                f"{self.name}: its state has {state_size} numbers, and its state_size is {self.spec.state_size}"
            )
        alive = view.alive.to(torch.bool, copy=True)
        self.view = self._flatten(view, alive, alive)
        self.cutoff = torch.full((num_envs,), NO_CUTOFF, device=device)

    def _reset_envs(self, mask: Tensor) -> None:
        kept = ~mask
        self.done, self.participated = self.done & kept, self.participated & kept[:, None]
        self.step_count, self.agent_steps = self.step_count * kept, self.agent_steps * kept
        self.reward_sum, self.cutoff = self.reward_sum * kept, self.cutoff.masked_fill(mask, NO_CUTOFF)
        view = self.env.reset_envs(mask)
        alive = view.alive.bool() & mask[:, None]
        self.view = self._flatten(self._match_parts(view, alive), alive, alive, self.view)

    def _apply_step_limit(self, done: Tensor) -> Tensor:
        if self.has_step_limit:
            return done | (self.step_count >= self.max_steps)
        if not self.autoreset and not is_satisfied(done | self.done | (self.step_count < MAX_STEPS)):
            raise ParleyError(f"env.max_steps: set it, since an episode of {self.name} exceeds {MAX_STEPS:,} steps")
        return done

    def _get_own_metrics(self) -> dict[str, Tensor]:
        """`return` is the mean over the agents that took part, and `team_return` is their sum."""
        mean_return = self.reward_sum / self.participated.sum(1).clamp(min=1)
        returns = {"return": mean_return, "team_return": self.reward_sum}
        return returns | {"steps": self.step_count, "agent_steps": self.agent_steps}

    def _flatten(self, view: View, alive: Tensor, observed: Tensor, base: View | None = None) -> View:
        view = view._replace(alive=alive, state=view.state if self.spec.state_size else None)
        return flatten_view(view, observed, self.env.observation_space, self.spec, self._locate, base)

    def _match_parts(self, view: View, alive: Tensor) -> View:
        """Give `view` the same optional parts as the previous one. They may differ only if no agent is `alive`."""
        previous: dict[str, Any] = {}
        for name in ("mask", "positions", "neighbours", *["state"] * self.use_state):
            if (getattr(view, name) is None) != (getattr(self.view, name) is None):
                if alive.any():
                    raise ParleyError(f"{self.name} must give {name} at every step, from its reset on, or never")
                previous[name] = getattr(self.view, name)
        return view._replace(**previous)

    def _locate(self, index: int, agent: int) -> str:
        return f"{self.name}, copy {index}, agent {self.roster.agents[agent]}, step {self.step_count[index]:.0f}"

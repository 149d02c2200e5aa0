"""The typed schema of `params.yaml`. The docstring of each key is its comment in that file."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from pipeline.errors import ParleyError
from pipeline.params import (
    MAX_EPISODES,
    Agents,
    Count,
    Episodes,
    FieldKind,
    NoneAsEmpty,
    Number,
    Options,
    Positive,
    Share,
    Size,
    Steps,
    Weight,
    Width,
)

PARAMS_FILE = Path("params.yaml")
SCRATCH = "scratch"
AUTO: Final = "auto"
NO_FILE = "data/none"
DEFAULT_NUM_ENVS = 128
MIN_ITERATIONS = 30  # a round that would have fewer batches gets fewer environments
MIN_GPU_ITERATIONS = 1000  # a GPU gets more environments only if the round keeps this many batches
MAX_DELAY_STEPS = 100


def _check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError("should be auto, cpu, cuda or cuda:N")
    return name


def _check_delay(value: Any, validate: Any) -> Any:
    bounds = value if isinstance(value, list) else [value, value]
    if [type(bound) for bound in bounds] != [int, int] or not 0 <= bounds[0] <= bounds[1] <= MAX_DELAY_STEPS:
        raise ValueError(f"should be an integer from 0 to {MAX_DELAY_STEPS}, or [min, max]")
    return validate(value)


def _check_greedy(value: Any, validate: Any) -> Any:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError("should be true, false or auto")
    return validate(value)


def _check_budget(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("should be a number from 0 to 1, or auto") from None


def _raise_first(errors: dict[str, Any]) -> None:
    """Raise the first message of `errors` whose condition is true."""
    for message in filter(errors.get, errors):
        raise ValueError(message)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class EnvParams(Section):
    id: str = "predator_prey"
    """a built-in task, logs, or your own package.module:factory"""
    options: Options = {}
    """keyword arguments of the task or the factory"""
    score: str | None = None
    """the metric that ranks teams: return, steps, or a number in info; null: the task's own, or return"""
    score_direction: Literal["maximize", "minimize"] | None = None
    """maximize or minimize; null: the task's own direction for its score, and otherwise maximize"""
    source: str = NO_FILE
    """a data file or directory that the environment reads; your modules are tracked automatically"""
    max_steps: Steps | None = None
    """step limit of an episode; null: until the environment ends it"""
    state: bool = True
    """whether the critic reads the environment's global state, if it has one"""
    fields: Annotated[dict[str, FieldKind], NoneAsEmpty] = {}
    """overrides a field's encoder: vector, category, grid, image or text"""


class ChannelParams(Section):
    message_bits: Annotated[int, Field(ge=1, le=2**15), Number] | None = 32
    """payload of a message; null: float32 numbers"""
    delay_steps: Annotated[int | list[int], WrapValidator(_check_delay)] = 0
    """steps until a message arrives: a number, or [min, max]"""
    drop: Share = 0.0
    """probability that a receiver misses a message"""
    max_senders: Agents | None = None
    """senders in one step, within range of each other; null: no limit"""
    range: Positive | None = None
    """distance that a message travels; null: as far as the environment allows"""
    protocol: Literal["broadcast", "groups"] = "broadcast"
    """broadcast: one way, to all in range; groups: ATOC's exchange within a step"""
    kind: Literal["attention", "mean", "lstm", "feed_forward", "relay"] = "attention"
    """how messages are aggregated: attention, mean, lstm, feed_forward or relay"""
    layers: Annotated[list[Width], Field(min_length=1, max_length=8)] = [16]
    """layer sizes of lstm and feed_forward"""
    initial_state: Literal["zeros", "random"] = "zeros"
    """the lstm's state at the start of each group: zeros or random"""
    message_size: Width | None = None
    """with message_bits: null, the numbers in a message; null: the whole thought"""

    @property
    def delay_bounds(self) -> list[int]:
        return self.delay_steps if isinstance(self.delay_steps, list) else [self.delay_steps] * 2

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        is_groups, is_random = self.protocol == "groups", self.initial_state == "random"
        errors = {
            "initial_state: random requires kind: lstm": is_random and self.kind != "lstm",
            "initial_state: random requires protocol: groups": is_random and not is_groups,
            "message_size requires message_bits: null; set one of them to null": self.message_size
            and self.message_bits,
            "delay_steps requires protocol: broadcast": is_groups and self.delay_bounds[1],
            "max_senders requires protocol: broadcast": is_groups and self.max_senders,
        }
        _raise_first(errors)
        return self


class Round(Section):
    start: str
    gate: Literal["never", "always", "random", "learned"]
    steps: Annotated[Count, Field(le=10**12)] | None
    budget: Annotated[Share | Literal["auto"], WrapValidator(_check_budget)]
    env_options: Options
    logs: str

    @property
    def max_rate(self) -> float:
        """The budget, or without one 1."""
        return 1.0 if self.budget == AUTO else self.budget


class TeamParams(Section):
    width: Width = 64
    """size of the hidden layers"""
    memory: bool = True
    """false: no hidden state is carried from one step to the next"""
    core: Literal["min_gru", "gru"] = "min_gru"
    """min_gru: two linear memories, trained in parallel over time; gru: one memory, after the channel"""
    critic: Literal["central", "local"] = "central"
    """central: reads all agents, and the state if there is one; local: one agent, as in IPPO"""


class GroupParams(Section):
    bandwidth: Agents = 4
    """maximum number of collaborators of an initiator"""
    hold: Size = 1
    """steps for which a group persists"""
    schedule: Literal["sequential", "parallel"] = "parallel"
    """sequential: a group reads the outputs of earlier groups; parallel: all read the same messages"""


class ImaginationParams(Section):
    model: Literal["none", "learned", "copy"] = "none"
    """none, learned, or copy: a control that predicts no change"""
    depth: Annotated[int, Field(ge=1, le=32), Number] = 3
    """steps in each imagined rollout"""
    width: Width = 128
    """size of the model's hidden layers"""
    code_size: Width = 16
    """size of an encoded rollout"""


class InitiatorParams(Section):
    gain: Literal["regret", "value"] = "regret"
    """regret: the divergence from an always-sending teacher that a message prevents; value: the critic's ΔQ"""
    rule: Literal["threshold", "sampled"] = "threshold"
    """threshold: send the highest gains, within the budget; sampled: ATOC's rule, which has no budget"""


class CollectParams(Section):
    episodes: Episodes | None = None
    """episodes stored as Parquet at the start of a round; null: enough for one batch"""


class AdvantageParams(Section):
    baseline: Literal["critic", "state_mean", "none"] = "critic"
    """what is subtracted from the return: critic, state_mean or none"""
    estimator: Literal["monte_carlo", "gae", "vtrace"] = "gae"
    """how returns are estimated: monte_carlo, gae, or vtrace for rollouts of another policy"""
    gamma: Share = 0.95
    """discount factor"""
    trace_decay: Share = 0.7
    """lambda of gae and vtrace"""
    max_ratio: Positive = 1.0
    """upper bound of vtrace's importance ratios"""
    epsilon: Positive = 0.01
    """width of the cells in which state_mean treats observations as equal"""
    reward: Literal["step", "episode"] = "step"
    """step: every reward counts; episode: only an agent's last one"""
    credit: Literal["individual", "team", "mixed"] = "mixed"
    """individual: an agent's own reward; team: the mean over live agents; mixed: half of each"""


class RmspropParams(Section):
    decay: Annotated[Share, Field(lt=1)] = 0.99
    """share of the mean squared gradient that each step keeps"""
    momentum: Annotated[Share, Field(lt=1)] = 0.0
    """share of the previous step that is added to the next"""
    epsilon: Positive = 1e-5
    """added to the root of the mean squared gradient"""


class ModelParams(Section):
    lr: Positive = 0.003
    """learning rate of imagination's environment model"""
    first_steps: Size = 600
    """its gradient steps on the stored rollouts"""
    steps: Size = 8
    """its gradient steps on each later batch"""


class EarlyStopParams(Section):
    patience: Size | None = None
    """iterations without improvement after which a round ends; null: no early stopping"""
    watch: Literal["return", "action_error", "baseline_error", "critic_error"] = "return"
    """the metric that must improve: return, action_error, baseline_error or critic_error"""
    min_delta: Weight = 0.0
    """smallest change that counts as an improvement"""


class TrainParams(Section):
    loss: Literal["ppo", "policy_gradient", "imitation"] = "ppo"
    """the policy's loss: ppo, policy_gradient or imitation"""
    optimizer: Literal["muon", "adam", "rmsprop"] = "muon"
    """muon (for the hidden matrices, with Adam for the rest), adam or rmsprop"""
    lr: Positive = 0.01
    """initial learning rate of a round; it decays to zero"""
    adapt: Annotated[Share, Field(gt=0)] = 0.6
    """factor on lr and entropy in a round that starts from a trained team"""
    num_envs: Episodes | None = None
    """environments that step in parallel; null: 128, fewer for large teams, images or short rounds, more on a GPU"""
    segment_length: Steps = 20
    """steps of each environment in a batch"""
    passes: Size | None = None
    """passes over the stored rollouts; null: one, or for logs enough for 100 batches"""
    epochs: Size = 1
    """passes over each batch"""
    minibatches: Size = 4
    """gradient steps in each epoch"""
    clip: Positive = 0.2
    """ppo's limit on the change of an action's probability"""
    temperature: Positive = 1.0
    """imitation weights an action by exp(advantage / temperature)"""
    entropy: Weight = 0.03
    """minimum weight of the entropy bonus; it decays with lr"""
    entropy_floor: Share = 0.9
    """share of the maximum entropy that a new team keeps; it decays with lr"""
    prediction: Weight = 1.0
    """weight of the self-supervised losses: future observations, teammates' observations and reward"""
    max_grad_norm: Positive = 1.0
    """gradients are clipped to this norm"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """of an update: float32, bfloat16 where the hardware has it, or auto: bfloat16 where that is also faster"""
    rmsprop: RmspropParams = RmspropParams()
    model: ModelParams = ModelParams()
    early_stop: EarlyStopParams = EarlyStopParams()


class EvaluateParams(Section):
    episodes: Annotated[int, Field(ge=2, le=MAX_EPISODES), Number] | None = None
    """unseen episodes for the team and each control; null: 2000, or fewer for long, large or slow tasks"""
    greedy: Annotated[bool | Literal["auto"], WrapValidator(_check_greedy)] = "auto"
    """true: the likeliest action; false: a sampled one; auto: whichever scores better on validation episodes"""
    env_options: Options = {}
    """overrides env.options, for example with more agents"""
    drop: Share | None = None
    """probability that a receiver misses a message; null: channel.drop"""


class Params(Section):
    env: EnvParams = EnvParams()
    """The task."""
    channel: ChannelParams = ChannelParams()
    """The radio, and how a receiver aggregates messages."""
    rounds: Annotated[dict[str, Round], Field(min_length=1)]
    """The rounds. start: scratch, an earlier round, or a team's directory. gate: never, always, random or learned.
    steps: environment steps; null: as many as any communicating team has in all its rounds.
    budget: messages per agent and step, or auto: the lowest rate that keeps the score.
    env_options: overrides of env.options. logs: your Parquet or CSV files, in place of collected episodes."""
    seed: Count = 0
    """on the CPU, the same seed gives the same results"""
    device: Annotated[str, AfterValidator(_check_device)] = "auto"
    """auto (a GPU where there is one), cpu, cuda or cuda:N"""
    engine: Literal["local", "processes", "ray"] = "local"
    """where training steps are collected: local, processes or ray"""
    workers: Width | None = None
    """processes that train or step environments; null: 2 for a tensor environment, and otherwise one for each core"""
    team: TeamParams = TeamParams()
    """The network that all agents share. From here on, the defaults are meant for every task."""
    groups: GroupParams = GroupParams()
    """ATOC's groups, with channel.protocol: groups."""
    imagination: ImaginationParams = ImaginationParams()
    """Rollouts in a learned environment model, as an input to the agent."""
    initiator: InitiatorParams = InitiatorParams()
    """The network that decides when to send."""
    collect: CollectParams = CollectParams()
    advantages: AdvantageParams = AdvantageParams()
    """How rewards become advantages."""
    train: TrainParams = TrainParams()
    """The weight updates."""
    evaluate: EvaluateParams = EvaluateParams()

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        starts, has_simulator = [SCRATCH], self.env.id != "logs"
        communicates = any(round_.gate != "never" for round_ in self.rounds.values())
        for name, round_ in self.rounds.items():
            if name == SCRATCH or not re.fullmatch(r"[a-z0-9_]{1,64}", name):
                raise ValueError(f"rounds: rename {name!r}: use a-z, 0-9 and _, and not {SCRATCH!r}")
            is_silent, is_auto = round_.gate == "never", round_.budget == AUTO
            errors = {
                f"start: {round_.start!r} is no earlier round; use {' or '.join(starts)}, or a team's directory": (
                    round_.start not in starts and not self.imports_team(name)
                ),
                "budget: auto requires gate: learned; give a number": round_.budget == AUTO
                and round_.gate != "learned",
                "budget: auto requires steps above 0; give a number": is_auto and round_.steps == 0,
                f"budget: gate: {round_.gate} requires more than 0": not is_silent and round_.budget == 0,
                "logs: name your logs, since env.id: logs has no simulator": not has_simulator
                and round_.logs == NO_FILE,
                "steps: use 0, since env.id: logs has no simulator": not has_simulator and round_.steps != 0,
                "start: gate: learned requires a start team that has learned to communicate; name a random round": (
                    round_.gate == "learned" and round_.start == SCRATCH and round_.logs == NO_FILE
                ),
                "steps: 0 runs no episode, so train.early_stop cannot watch return; watch action_error": (
                    round_.steps == 0 and self.train.early_stop.patience and self.train.early_stop.watch == "return"
                ),
                "steps: null requires gate: never, and a communicating round to match; give a number": (
                    round_.steps is None and not (is_silent and communicates)
                ),
            }
            _raise_first({f"rounds.{name}.{message}": condition for message, condition in errors.items()})
            starts.append(name)
        is_value = self.initiator.gain == "value"
        errors = {
            "initiator.rule: sampled requires initiator.gain: value": self.initiator.rule == "sampled" and not is_value,
            "initiator.gain: value requires channel.delay_steps: 0": is_value and self.channel.delay_bounds[1] > 0,
        }
        _raise_first(errors)
        return self

    def imports_team(self, name: str) -> bool:
        """Return whether the `start` of the round `name` is a directory. A round's name takes precedence."""
        start = self.rounds[name].start
        return start not in (SCRATCH, *self.rounds) and ("/" in start or os.path.isdir(start))  # noqa: PTH112

    def get_round(self, name: str) -> Round:
        if name not in self.rounds:
            raise ParleyError(f"{PARAMS_FILE} has no round {name!r}; it has {', '.join(self.rounds)}")
        return self.rounds[name]

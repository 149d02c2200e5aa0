"""How training uses the hardware: the precision of an update, the processes on a CPU, and the size of a batch."""

import torch

from pipeline.config.schema import MIN_GPU_ITERATIONS, MIN_ITERATIONS, AdvantageParams, Params, TrainParams
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import Team
from pipeline.training.collector import compute_num_envs
from pipeline.training.initiator_targets import LABELERS, Labeler

MIN_BFLOAT16_SIZE = 200_000  # of a minibatch. Below it, the conversions cost more than the matrix products gain
MIN_REPLICA_SIZE = 50_000  # of a replica's minibatch. Below it, the time is that of calling the operations
MIN_REPLICATED_WORK = 150_000_000  # the size of all minibatches of a round, which must repay a process's start-up
DEFAULT_REPLICAS = 2  # on any machine, so that the number of cores changes no result
MAX_GPU_BATCH_FACTOR = 32
MIN_NUM_ENVS = 8


def compute_minibatch_size(team: Team, row_count: int) -> int:
    """Estimate the work on `row_count` rows, as the numbers in their observations and in one hidden layer."""
    return row_count * (team.config.spec.row_size + team.config.team.width)


def has_static_iteration(team: Team, vector_env: VectorEnv, advantages: AdvantageParams) -> bool:
    """Whether no shape or branch of a training iteration depends on the values of tensors."""
    labeler = LABELERS[team.config.gain] if team.config.gain else Labeler
    components = team, vector_env, labeler
    return all(component.has_static_shapes for component in components) and advantages.baseline != "state_mean"


def compute_replica_count(params: Params, team: Team, vector_env: VectorEnv, step_count: int) -> int:
    """Return the number of processes among which a round of `step_count` fresh steps splits its environments.

    A Python environment has its own workers. The other excluded components keep state that replicas do not exchange.
    """
    train, step_size = params.train, compute_minibatch_size(team, vector_env.env.agents)
    is_supported = team.device.type == "cpu" and params.engine == "local"
    is_supported &= has_static_iteration(team, vector_env, params.advantages)
    if not is_supported or step_count * step_size * train.epochs < MIN_REPLICATED_WORK:
        return 1
    env_count = compute_num_envs(train, vector_env) // train.minibatches
    limit = min(env_count, env_count * train.segment_length * step_size // MIN_REPLICA_SIZE)
    return max(1, min(params.workers or DEFAULT_REPLICAS, limit))


def scale_batch(params: TrainParams, vector_env: VectorEnv, step_count: int, can_grow: bool) -> TrainParams:
    """Resolve `num_envs: null` for a round of `step_count` fresh steps.

    A short round gets fewer environments, so that it has `MIN_ITERATIONS` batches. With `can_grow`, a long round gets
    more, which cost a GPU little time, as far as it keeps `MIN_GPU_ITERATIONS`.
    """
    if params.num_envs or not step_count:
        return params
    num_envs, segment_count = compute_num_envs(params, vector_env), step_count // params.segment_length
    num_envs = min(num_envs, max(segment_count // MIN_ITERATIONS, MIN_NUM_ENVS, params.minibatches))
    factor = min(segment_count // (MIN_GPU_ITERATIONS * num_envs), MAX_GPU_BATCH_FACTOR) if can_grow else 1
    return params.model_copy(update={"num_envs": num_envs * max(1, factor)})


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def selects_bfloat16(precision: str, device: torch.device, minibatch_size: int) -> bool:
    """Emulated bfloat16 is several times slower than float32, so it is never used."""
    is_faster = device.type == "cpu" and minibatch_size >= MIN_BFLOAT16_SIZE
    return (precision == "bfloat16" or (precision == "auto" and is_faster)) and has_native_bfloat16(device)

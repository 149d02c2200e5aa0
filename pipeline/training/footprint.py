"""An estimate of the memory that training takes."""

from pipeline.config.schema import TrainParams
from pipeline.envs.vector_env import VectorEnv
from pipeline.models.team import Team
from pipeline.training.collector import compute_num_envs


def estimate_update_bytes(team: Team, vector_env: VectorEnv, params: TrainParams) -> float:
    """The weights with their optimizer and boundary copies, a batch, and the activations of a minibatch."""
    agent_count, width, channel = vector_env.env.agents, team.config.team.width, team.config.channel
    num_envs, observation_size = compute_num_envs(params, vector_env), team.encoder.observation_size
    batch_bytes = 4 * (3 * vector_env.spec.row_size + 7 * observation_size + 10 * width)
    activation_bytes = 4 * (4 * vector_env.spec.row_size + 6 * observation_size + 30 * width)
    if channel.protocol == "broadcast" and team.config.gate != "never":  # each receiver has an entry for each sender
        is_shared = not (channel.drop or channel.range or isinstance(channel.delay_steps, list))
        batch_bytes += 4 * agent_count
        activation_bytes += 4 * agent_count * (6 if is_shared and channel.kind in ("attention", "mean") else 2 * width)
    row_count = (params.segment_length + 1) * num_envs * agent_count
    weight_bytes = sum(weight.nbytes for weight in team.parameters())
    return 6 * weight_bytes + row_count * (batch_bytes + activation_bytes / min(params.minibatches, num_envs))

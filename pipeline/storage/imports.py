"""Copies a team that a round's `start` names by its path into the pipeline, with the radio of `params.yaml`."""

import json
from pathlib import Path

import torch

from pipeline.config.schema import SCRATCH, ChannelParams, Params
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.models.team import Team
from pipeline.runtime import derive_seed
from pipeline.storage import layout, provenance
from pipeline.storage.teams import read_history, read_team_for, save_team

LINK_KEYS = ("delay_steps", "drop", "max_senders", "range")
MARKER = "import.json"


def import_team(params: Params, name: str, spec: Spec) -> None:
    """Write the start team of the round `name` to the path on which its stages depend in `dvc.yaml`."""
    round_, key = params.rounds[name], f"rounds.{name}.start"
    source, destination = Path(round_.start), layout.get_start_directory(round_.start)
    _check_destination(params, destination, source, key)
    team = read_team_for(spec, source, torch.device("cpu"))
    if (protocol := team.config.channel.protocol) != params.channel.protocol:
        raise ParleyError(f"{key}: {source} uses the protocol {protocol}; set channel.protocol: {protocol}")
    if (bit_count := team.config.channel.message_bits) != params.channel.message_bits and round_.gate == "learned":
        raise ParleyError(
            f"{key}: {source} has message_bits: {json.dumps(bit_count)}; set channel.message_bits to that, "
            "or let a round with gate: random learn the new messages first"
        )
    torch.manual_seed(derive_seed(params.seed, "import"))
    with layout.write_output(destination) as directory:
        save_team(_change_radio(team, params.channel), read_history(source), directory)
        earlier = provenance.read_provenance(source) if (source / provenance.FILE).exists() else []
        used_params = provenance.select_params(params, "channel")
        provenance.write_provenance("import", used_params, team.device, earlier, directory)
        (directory / MARKER).write_text(json.dumps({"digest": layout.compute_digest(source)}) + "\n")


def _change_radio(team: Team, channel: ChannelParams) -> Team:
    """The layers that encode and decode a message start anew if its size changes. All other weights are kept."""
    keys = {*LINK_KEYS}
    if channel.message_bits != team.config.channel.message_bits:
        keys |= {"message_bits", "message_size"}
    changed = team.config.channel.model_copy(update=channel.model_dump(include=keys))
    result = Team(team.config.model_copy(update={"channel": changed}))
    shapes = {name: tensor.shape for name, tensor in result.state_dict().items()}
    weights = {name: tensor for name, tensor in team.state_dict().items() if tensor.shape == shapes.get(name)}
    result.load_state_dict(weights, strict=False)
    result.encoder.vocabulary.add_words(team.encoder.vocabulary.ids)
    return result


def _check_destination(params: Params, destination: Path, source: Path, key: str) -> None:
    """`..` in a path can lead out of data/teams, and any path can lead to another output."""
    outputs = [layout.TEAMS / name for name in (SCRATCH, *params.rounds)]
    outputs += [path for path in layout.OUTPUT_FILES if path not in (layout.TEAMS, layout.DATA)]
    overlaps = any(destination.is_relative_to(path) or path.is_relative_to(destination) for path in outputs)
    is_taken = destination.exists() and not (destination / MARKER).exists()
    if overlaps or is_taken or not destination.is_relative_to(layout.DATA):
        raise ParleyError(f"{key}: its copy cannot be kept in {destination}; give the path {source.resolve()}")

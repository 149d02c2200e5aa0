"""Converts a version 1 team, which has the GRU core, the groups protocol, float messages and ATOC's classifier."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

RENAMES = {
    r"^imagination\.": "encoder.imagination.",
    r"\.viewer\.": ".frame_encoder.",
    r"imagination\.reader\.": "imagination.lstm.",
    r"imagination\.join\.": "imagination.output.",
    r"\.rewards\.": ".reward_normalizer.",
    r"\.standardize\.": ".normalizer.",
    r"\.words\.": ".embedding.",
    r"\.reader\.": ".gru.",
    r"^recall\.": "core.state_input.",
    r"^cell\.own\.": "core.mix.",
    r"^cell\.": "core.",
    r"^phrase\.": "message_encoder.projection.",
    r"^channel\.": "protocol.channel.",
    r"^critic\.own\.": "critic.input.",
    r"^critic\.deep\.": "critic.hidden.",
    r"^critic\.everyone\.": "critic.pooled.",
    r"^states\.": "critic.state_normalizer.",
    r"^returns\.": "critic.returns.",
    r"^initiator\.threshold": "threshold",
}
UNUSED = r"belief\.|critic\.state_normalizer\.|initiator\.(peak|sampled)"
"""No output depends on these, where the current team has no such tensor."""
NEW_VALUES = {
    r".*\.limit": torch.inf,
    r".*\.batch_count": 1000,
    r".*\.gains": 1,
    r"(future|teammate|reward)_head\..*|send_rate|exploration": 0,
}


def migrate_config(config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    groups = dict(config["groups"])
    channel = config["channel"] | {"protocol": "groups", "message_bits": None, "range": groups.pop("reach")}
    gate = {"gate": "sampled" if weights["initiator.sampled"] else "threshold", "gain": "value"}
    return config | gate | {"team": config["team"] | {"core": "gru"}, "groups": groups, "channel": channel}


def migrate_weights(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    """Only the shapes and types of `expected` are read. New inputs of the critic get zero weights."""
    migrated = {}
    for name, tensor in weights.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name in expected or not re.match(UNUSED, name):
            migrated[name] = tensor.to(expected.get(name, tensor).dtype)
    if "core.heard.weight" in migrated:
        migrated["core.mix.weight"] = torch.cat([migrated["core.mix.weight"], migrated.pop("core.heard.weight")], 1)
    critic = migrated["critic.input.weight"]
    # The critic's new inputs are those of the encoder, whose size the file has confirmed.
    migrated["critic.input.weight"] = pad(critic, (0, migrated["encoder.mix.0.weight"].shape[1]))
    if all(expected[name].shape == tensor.shape for name, tensor in migrated.items() if name in expected):
        for name in expected.keys() - migrated.keys():
            for value in (value for pattern, value in NEW_VALUES.items() if re.fullmatch(pattern, name)):
                migrated[name] = torch.full(expected[name].shape, float(value))
    return migrated

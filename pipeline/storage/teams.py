"""A team on disk: `team.json`, `weights.safetensors` and `learning.csv`. None of them is code."""

import csv
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipeline.config.messages import describe_validation_error
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.models.team import Team, TeamConfig
from pipeline.storage.layout import compute_checksums, read_versioned, verify_checksums
from pipeline.storage.migrations import migrate_config, migrate_weights

VERSION = 2
CONFIG, WEIGHTS, LEARNING = "team.json", "weights.safetensors", "learning.csv"
GATE_TENSORS = ("initiator.", "threshold", "send_rate", "exploration")

History = list[dict[str, float | str]]
"""A row for each iteration of all the rounds that led to a team."""


class _SkipInitialization(TorchFunctionMode):
    """Skips in-place operations on meta tensors. They have no effect, and some would import SymPy."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target: Any = args[0] if args else (kwargs or {}).get("tensor")
        is_in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        return target if is_in_place and target.is_meta else function(*args, **kwargs or {})


def save_team(team: Team, history: History, directory: Path) -> None:
    (directory / WEIGHTS).write_bytes(_serialize_weights(team))  # safetensors' save_file would set the mode to 0600
    write_csv(history, directory / LEARNING)
    content = {"format": "parley.team", "version": VERSION} | json.loads(team.config.model_dump_json())
    content["vocabulary"] = list(team.encoder.vocabulary.ids)
    content["checksums"] = compute_checksums(directory, [WEIGHTS, LEARNING])
    (directory / CONFIG).write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def read_team(directory: Path, device: torch.device) -> Team:
    version, content = read_versioned(directory / CONFIG, "team", VERSION)
    path = directory / WEIGHTS
    _verify_file(directory, WEIGHTS)
    try:
        weights = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ParleyError(f"{path} does not hold a team's weights: {error}") from None
    try:
        content.pop("checksums", None)
        words = content.pop("vocabulary")
        config = TeamConfig.model_validate(migrate_config(content, weights) if version == 1 else content)
        _check_spaces(config, directory / CONFIG)
        with torch.device("meta"), _SkipInitialization():  # allocates nothing, whatever sizes the file states
            team = Team(config)
        team.encoder.vocabulary.add_words(words)
        weights = migrate_weights(weights, team.state_dict()) if version == 1 else weights
    except ParleyError:
        raise
    except ValidationError as error:
        raise ParleyError(f"{directory / CONFIG}: {describe_validation_error(error)}") from None
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ParleyError(f"{directory / CONFIG} does not describe the team in {WEIGHTS}: {error!r}") from None
    _check_weights(weights, team.state_dict(), path)
    team.load_state_dict({name: tensor.clone() for name, tensor in weights.items()}, assign=True)
    return team.to(device)


def read_team_for(spec: Spec, directory: Path, device: torch.device) -> Team:
    team = read_team(directory, device)
    if differences := team.config.spec.list_differences(spec):
        raise ParleyError(f"{directory} does not fit the environment: their {' and '.join(differences)} differ")
    return team


def compute_fingerprint(team: Team) -> str:
    """Identifies the team whose log-probabilities and values a rollout holds. Those do not depend on the gate."""
    return hashlib.sha256(_serialize_weights(team, excluded=GATE_TENSORS)).hexdigest()


def write_csv(rows: History, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def read_history(directory: Path) -> History:
    path = directory / LEARNING
    _verify_file(directory, LEARNING)
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ParleyError(f"{path} does not hold a team's history: {error}") from None
    if not text.endswith("\n"):
        raise ParleyError(f"{path} does not hold a team's history: its last line is truncated")
    return list(csv.DictReader(text.splitlines()))


def _verify_file(directory: Path, name: str) -> None:
    version, content = read_versioned(directory / CONFIG, "team", VERSION)
    if version > 1:
        checksums: Any = content.get("checksums")
        verify_checksums(directory, {name: checksums.get(name, "")} if isinstance(checksums, dict) else checksums)


def _check_spaces(config: TeamConfig, path: Path) -> None:
    """No weight confirms the roster's sizes, so they are compared with the spec before any space is built."""
    roles, fields = config.roster.roles, config.spec.fields.values()
    if not roles or not all(role.agents for role in roles):
        raise ParleyError(f"{path}: roster.roles requires at least one role, and an agent in each")
    if not fields or any(size < 1 for field in fields for size in field.shape):
        raise ParleyError(f"{path}: spec.fields requires at least one field, and positive shapes")
    limits = {"observation": sum(field.size for field in fields), "action": config.spec.actions.mask_size}
    for name, limit in limits.items():
        if (size := max(_count_values(getattr(role, f"{name}_space"), name == "action") for role in roles)) > limit:
            raise ParleyError(f"{path}: a role's {name}_space has {size:,} values, and spec has only {limit:,}")


def _count_values(space: Any, counts_choices: bool) -> int:
    if (parts := getattr(space, "spaces", None)) is not None:
        return sum(
            _count_values(part, counts_choices) for part in (parts.values() if isinstance(parts, dict) else parts)
        )
    choice_count = int(np.sum(getattr(space, "nvec", getattr(space, "n", 0)))) if counts_choices else 0
    return max(choice_count, math.prod(getattr(space, "shape", [getattr(space, "max_length", 1)])))


def _check_weights(weights: dict[str, Tensor], expected: dict[str, Tensor], path: Path) -> None:
    for name in [*weights, *expected]:
        shapes = [f"{t[name].dtype} {list(t[name].shape)}" if name in t else "absent" for t in (expected, weights)]
        if shapes[0] != shapes[1]:
            raise ParleyError(
                f"{path} is not the team that {CONFIG} describes, with an action head and a scalar baseline head: "
                f"{name} should be {shapes[0]}, and is {shapes[1]}"
            )
    for name, tensor in weights.items():
        if (tensor.isnan() if name.endswith(("threshold", ".limit")) else ~tensor.isfinite()).any():
            raise ParleyError(f"{path} is damaged: {name} is not finite")


def _serialize_weights(team: Team, excluded: tuple[str, ...] = ()) -> bytes:
    tensors = team.state_dict().items()
    return save({name: tensor.cpu().contiguous() for name, tensor in tensors if not name.startswith(excluded)})

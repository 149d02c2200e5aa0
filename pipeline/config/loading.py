"""Reads and validates `params.yaml`, and derives the values that depend on several rounds."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from pipeline.config.messages import describe_validation_error
from pipeline.config.schema import DEFAULT_NUM_ENVS, MIN_GPU_ITERATIONS, PARAMS_FILE, SCRATCH, Params
from pipeline.config.upgrade import list_upgrade_steps
from pipeline.errors import ParleyError

EXTRA_BATCHES = 3  # upper bound of what a round adds to its `steps`: the stored rollouts, and its last batch
MAX_FILE_BYTES, MAX_DEPTH, MAX_NODES = 2**18, 20, 100_000


def load_params(path: Path = PARAMS_FILE) -> Params:
    """Parse the file as DVC does, as YAML 1.2, and validate it. No round of the result has `steps: null`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ParleyError(f"{path} exceeds {MAX_FILE_BYTES:,} bytes: move the data to a file in env.source")
        text = path.read_text(encoding="utf-8")
        if match := re.search(r"^[^#\n]*?(?:^|[: ])([\xa0\u2000-\u200b\u202f\u3000])", text, re.MULTILINE):
            line = text.count("\n", 0, match.end()) + 1
            raise ParleyError(f"{path}, line {line}: YAML does not read {match[1]!a} as a space; type a plain one")
        values = _parse_yaml(text) or {}
        if steps := list_upgrade_steps(values):
            raise ParleyError(f"{path} is from Parley 0.1. Run `parley preset quick` for a new one, or: {steps}")
        return resolve_steps(Params.model_validate(values))
    except FileNotFoundError:
        raise ParleyError(f"{path} is missing: go to the project's directory, or run `parley preset`") from None
    except MarkedYAMLError as error:
        raise ParleyError(f"{path}, line {error.problem_mark.line + 1}: {error.problem!s:.200}") from None
    except RecursionError:
        raise ParleyError(f"{path} exceeds {MAX_DEPTH} levels or {MAX_NODES:,} values, with aliases expanded") from None
    except (YAMLError, UnicodeDecodeError):
        raise ParleyError(f"{path} is not YAML in UTF-8: save it in that encoding") from None
    except ValidationError as error:
        raise ParleyError(f"{path}: {describe_validation_error(error, Params)}") from None


def _parse_yaml(text: str) -> Any:
    """Bound the expanded size before constructing any value, and locate values that cannot be constructed."""
    yaml = YAML(typ="safe", pure=True)
    root = yaml.compose(text)
    nodes = [(root, 0)] if root else []
    for node, depth in nodes:
        if depth > MAX_DEPTH or len(nodes) > MAX_NODES:
            raise RecursionError
        if node.id != "scalar":
            nodes += [(child, depth + 1) for item in node.value for child in (item if node.id == "mapping" else [item])]
    try:
        for node in (node for node, _ in nodes if node.id == "scalar" and node.value not in ("<<", "=")):
            yaml.constructor.construct_object(node)
        return yaml.constructor.construct_document(node := root) if root else None
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
        raise MarkedYAMLError(None, None, f"invalid {node.tag.split(':')[-1]}: {error}", node.start_mark) from None


def render_round_files(params: Params) -> dict[str, str]:
    """Return the files of data/rounds, so that a stage need not depend on the params of other rounds."""
    values: dict[str, Any] = {name: {"steps": round_.steps} for name, round_ in params.rounds.items()}
    values[SCRATCH] = {"communicates": any(round_.gate != "never" for round_ in params.rounds.values())}
    return {f"{name}.json": json.dumps(value) + "\n" for name, value in values.items()}


def resolve_steps(params: Params) -> Params:
    """Replace each `steps: null`, so that the silent baseline trains at least as long as any communicating team."""
    batch_steps = (params.train.num_envs or DEFAULT_NUM_ENVS) * params.train.segment_length
    totals: dict[str, int] = {}
    rounds = dict(params.rounds)
    for name, round_ in rounds.items():
        steps = round_.steps or 0
        extra_steps = EXTRA_BATCHES * max(batch_steps, steps // MIN_GPU_ITERATIONS)
        totals[name] = totals.get(round_.start, 0) + steps + extra_steps
    longest = max((totals[name] for name, round_ in rounds.items() if round_.gate != "never"), default=0)
    for name, round_ in rounds.items():
        start_steps = totals.get(round_.start, 0)
        steps = max(0, longest - start_steps) if round_.steps is None else round_.steps
        rounds[name], totals[name] = round_.model_copy(update={"steps": steps}), start_steps + steps
    return params.model_copy(update={"rounds": rounds})

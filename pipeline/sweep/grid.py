"""Expands the options of `parley sweep` to validated experiments."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dvc.utils.serialize import dumps_yaml, loads_yaml
from ruamel.yaml import YAML, YAMLError

from pipeline.analysis.comparison import format_param
from pipeline.config.loading import load_params
from pipeline.config.messages import describe_unknown_key
from pipeline.config.schema import PARAMS_FILE, Params
from pipeline.config.sources import check_sources
from pipeline.errors import ParleyError
from pipeline.stages.validate import check_envs

MAX_SLUG_LENGTH = 60


@dataclass(frozen=True)
class Experiment:
    name: str
    """Valid as a git ref and as a directory name."""
    label: str
    params_text: str
    params: Params


def create_experiments(options: Sequence[str], seed_count: int) -> list[Experiment]:
    """Seeds count up from the seed of params.yaml. They vary fastest, so that parallel jobs rarely share a stage."""
    first_seed, text = load_params().seed, PARAMS_FILE.read_text(encoding="utf-8")
    experiments: dict[str, Experiment] = {}
    for setting in parse_grid(options):
        try:
            seeds = range(first_seed, first_seed + seed_count)
            replicates = [_create_experiment(text, setting | {"seed": seed}) for seed in seeds]
            _check_inputs(replicates[0].params)
        except ParleyError as error:
            raise ParleyError(f"{_format_setting(setting) or PARAMS_FILE}: {error}") from None
        experiments |= {experiment.name: experiment for experiment in replicates}
    return list(experiments.values())


def parse_grid(options: Sequence[str]) -> list[dict[str, Any]]:
    """Return every combination. Each option is `key=a,b`, with the values in the syntax of a YAML flow sequence."""
    axes: dict[str, list[Any]] = {}
    for option in options:
        key, _, text = option.removeprefix("+").partition("=")  # DVC marks a new key with +
        try:
            values = YAML(typ="safe", pure=True).load(f"[{text}]")
        except (YAMLError, ValueError, RecursionError):
            values = None
        if not key or not values or not isinstance(values, list):
            raise ParleyError(f"-S {option!r:.200}: expected KEY=A,B with YAML values, as in channel.drop=0,0.2")
        if key == "seed":
            raise ParleyError("-S seed: use --seeds N, which counts up from the seed in params.yaml")
        if key in axes:
            raise ParleyError(f"-S {key} is given twice: list all its values in one option")
        axes[key] = values
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _create_experiment(base_text: str, setting: dict[str, Any]) -> Experiment:
    document = loads_yaml(base_text, typ="rt")
    for key, value in setting.items():
        _set_value(document, key, value)
    text = dumps_yaml(document)
    with TemporaryDirectory() as directory:
        (path := Path(directory) / PARAMS_FILE).write_text(text, encoding="utf-8")
        try:
            params = load_params(path)
        except ParleyError as error:
            raise ParleyError(str(error).removeprefix(f"{path}: ")) from None
    *parts, seed = (f"{key.rpartition('.')[2]}-{format_param(value)}" for key, value in setting.items())
    slug = "-".join(re.findall(r"\d+\.\d+|\w+", " ".join(parts), re.ASCII))[:MAX_SLUG_LENGTH]
    digest = hashlib.sha256(params.model_dump_json().encode()).hexdigest()[:6]
    name = "-".join(part for part in ("sweep", slug, seed, digest) if part)
    return Experiment(name, _format_setting(setting), text, params)


def _set_value(document: Any, key: str, value: Any) -> None:
    """The schema rejects an unknown last part of `key`, except in free-form sections such as `env.options`."""
    *sections, name = key.split(".")
    owners = [section for section, values in document.items() if isinstance(values, dict) and name in values]
    if not sections and name not in document and owners:
        raise ParleyError(f"{name} is unknown: did you mean {owners[0]}.{name}?")
    for index, section in enumerate(sections):
        if section not in document:
            raise ParleyError(describe_unknown_key(".".join(sections[: index + 1]), list(map(str, document))))
        if not isinstance(document := document[section], dict):
            raise ParleyError(f"{'.'.join(sections[: index + 1])} is a value, not a section")
    document[name] = value


def _check_inputs(params: Params) -> None:
    check_sources(params)
    check_envs(params)


def _format_setting(setting: dict[str, Any]) -> str:
    return " ".join(f"{key}={format_param(value)}" for key, value in setting.items())

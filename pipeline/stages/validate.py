"""Check params.yaml before anything is trained."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from pipeline.config.loading import load_params, render_round_files
from pipeline.config.schema import PARAMS_FILE, Params
from pipeline.config.sources import MODULES, check_sources, find_user_modules, render_digests
from pipeline.errors import ParleyError
from pipeline.project import DVC_FILE, read_stages
from pipeline.storage import layout

if TYPE_CHECKING:
    from pipeline.envs.spec import Spec


@click.command()
def validate() -> None:
    """Check params.yaml, and name the first invalid key.

    Writes what DVC cannot derive: data/modules.json, with a digest of each module of yours that the environment
    imports, and data/rounds, with the values that depend on several rounds. A team that a round's start names by
    its directory is copied under data/teams, with the radio of params.yaml.
    """
    params = load_params()
    check_sources(params)
    if DVC_FILE.exists():
        _require_declared_keys(params)
    imports = list(filter(params.imports_team, params.rounds))
    if ":" in params.env.id or _list_overrides(params) or imports:
        spec = check_envs(params)
        for name in imports:
            from pipeline.storage.imports import import_team  # it imports torch

            import_team(params, name, spec)
    with layout.write_output(layout.ROUNDS) as directory:
        for file, text in render_round_files(params).items():
            (directory / file).write_bytes(text.encode())
    for path, text in {MODULES: render_digests(find_user_modules(params)), layout.VALID: "valid\n"}.items():
        path.unlink(missing_ok=True)  # it may be a link into DVC's cache
        path.write_bytes(text.encode())


def _require_declared_keys(params: Params) -> None:
    """DVC has no defaults, and would report a missing key only after its stage has run."""
    stages = (stage for stage in read_stages(DVC_FILE).values() if "python -m pipeline" in stage["cmd"])
    for key in (key for stage in stages for key in stage.get("params", []) if isinstance(key, str) and "$" not in key):
        section: Any = params
        for part in key.split("."):
            if part not in section.model_fields_set:
                raise ParleyError(f"{PARAMS_FILE}: {key} is missing: add it; `parley preset` writes every key")
            section = getattr(section, part)


def _list_overrides(params: Params) -> dict[str, dict[str, Any]]:
    overrides = {f"rounds.{name}.env_options": round_.env_options for name, round_ in params.rounds.items()}
    overrides["evaluate.env_options"] = params.evaluate.env_options
    return {key: options for key, options in overrides.items() if options}


def check_envs(params: Params) -> "Spec":
    """Create and reset the environment with each set of options, which also imports its modules."""
    from pipeline import capacity, runtime  # these import torch
    from pipeline.envs.registry import create_vector_env

    device, spec = runtime.select_device(params.device), None
    for key, options in {"env.options": params.env.options, **_list_overrides(params)}.items():
        with closing(create_vector_env(params.env, options, key, workers=1)) as vector_env:
            if differences := (spec := spec or vector_env.spec).list_differences(vector_env.spec):
                raise ParleyError(f"{key} changes the {' and '.join(differences)}, so the team would not fit")
            capacity.require_memory(capacity.PAIR_BYTES * vector_env.env.agents**2, device, f"the agents in {key}")
            if vector_env.env.playable:
                vector_env.reset(1, runtime.create_generator(device, params.seed))
    return vector_env.spec

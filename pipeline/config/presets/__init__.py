"""Presets: each YAML file here lists what it changes in the schema's defaults, or in the preset it `extends`."""

import io
from importlib.resources import files
from inspect import cleandoc
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from pipeline.config.schema import NO_FILE, Params, Round

DEFAULT = "quick"
COMMENT_COLUMN = 26


def list_presets() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in files(__name__).iterdir() if file.name.endswith(".yaml"))


def read_preset(name: str) -> dict[str, Any]:
    values = YAML(typ="safe").load(files(__name__).joinpath(f"{name}.yaml").read_text(encoding="utf-8"))
    own_rounds = list(values.get("rounds", {}))
    values = merge_values(read_preset(values.pop("extends")), values) if "extends" in values else values
    order = own_rounds if set(own_rounds) == set(values["rounds"]) else values["rounds"]  # naming all sets their order
    defaults = {"env_options": {}, "logs": NO_FILE}
    return values | {"rounds": {name: defaults | values["rounds"][name] for name in order}}


def render_preset(name: str) -> bytes:
    return render_params(Params.model_validate(read_preset(name))).encode()


def merge_values(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = (key for key, value in changes.items() if isinstance(value, dict) and isinstance(base.get(key), dict))
    return base | changes | {key: merge_values(base[key], changes[key]) for key in nested}


def render_params(params: Params) -> str:
    """Render every key with its comment, so that `dvc exp run -S` can set any of them."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 200
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(_add_comments(params), text)
    return "# Edit this file and run `dvc repro`, or start again from `parley preset NAME`.\n" + text.getvalue()


def _add_comments(value: Any) -> Any:
    if not isinstance(value, (list, dict, BaseModel)):
        return value
    node: Any = CommentedSeq(value) if isinstance(value, list) else CommentedMap(dict(value))
    if isinstance(value, (list, Round)):
        node.fa.set_flow_style()
    for key in range(len(node)) if isinstance(value, list) else node:
        node[key] = _add_comments(node[key])
    for key, field in type(value).model_fields.items() if isinstance(value, BaseModel) else []:
        if isinstance(value, Params) and isinstance(node[key], dict):
            node.yaml_set_comment_before_after_key(key, before="\n" + cleandoc(field.description or ""))
        elif field.description:
            node.yaml_add_eol_comment(field.description, key, column=COMMENT_COLUMN)
    if isinstance(value, Params):
        node.yaml_set_comment_before_after_key("seed", before="\nThe run.")
    return node

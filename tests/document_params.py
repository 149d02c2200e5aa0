"""`python -m tests.document_params` rewrites docs/params-reference.md from the schema of params.yaml."""

import json
import re
from pathlib import Path

from pipeline.config.schema import Params

PAGE = Path(__file__).parent.parent / "docs/params-reference.md"
INTRODUCTION = """# Params reference

Every key of [`params.yaml`](params.md). `python -m tests.document_params` generates this page from
[`schema.py`](../pipeline/config/schema.py). A preset or a new project sets its own `env` and `rounds`.
"""
TABLE_HEADER = ["| Key | Type or choices | Default | Limits | Description |", "|---|---|---|---|---|"]
SCHEMA = Params.model_json_schema()
# Pydantic keeps its own name for a bound that follows a validator. Of two bounds on one side, the later one applies.
LOWER_BOUNDS = {"minimum": "≥", "ge": "≥", "exclusiveMinimum": ">", "gt": ">"}
UPPER_BOUNDS = {"maximum": "≤", "le": "≤", "exclusiveMaximum": "<", "lt": "<"}


def resolve_reference(node):
    """Return `node` merged with the definition that it refers to, if any."""
    return SCHEMA["$defs"][node["$ref"].rpartition("/")[2]] | node if "$ref" in node else node


def format_value(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def format_type(node):
    if "anyOf" in node:
        return ", ".join(map(format_type, node["anyOf"]))
    if "enum" in node or "const" in node:
        return ", ".join(map(format_value, node.get("enum") or [node["const"]]))
    if node["type"] == "array":
        return f"list of {format_type(node['items'])}s"
    return {"object": "mapping", "null": "`null`"}.get(node["type"], node["type"])


def list_limits(node):
    limits = []
    for symbols in (LOWER_BOUNDS, UPPER_BOUNDS):
        limits += [f"{symbol} {node[name]:,}" for name, symbol in symbols.items() if name in node][-1:]
    if "maxItems" in node:
        limits.append(f"{node['minItems']} to {node['maxItems']} items")
    children = [node["items"]] if "items" in node else node.get("anyOf", [])
    return limits + [limit for child in children for limit in list_limits(child)]


def iterate_rows(section, prefix):
    """Yield a table row for each key of `section`, including those of its nested sections."""
    for name, node in section["properties"].items():
        node = resolve_reference(node)
        if "properties" in node:
            yield from iterate_rows(node, f"{prefix}{name}.")
            continue
        default = format_value(node["default"]) if "default" in node else "required"
        limits, description = ", ".join(list_limits(node)), node.get("description", "")
        cells = f"`{prefix}{name}`", format_type(node), default, limits, description
        yield f"| {' | '.join(cells)} |"


def describe_round(rounds):
    """Return the schema of one round. The docstring of `rounds` describes its keys, each as `key: text.`"""
    properties = resolve_reference(rounds["additionalProperties"])["properties"]
    _, *parts = re.split(rf"\s({'|'.join(properties)}): ", rounds["description"])
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    return {"properties": {key: node | {"description": texts[key].rstrip(".")} for key, node in properties.items()}}


def render_page():
    sections, top_level_keys = {}, {}
    for name, node in SCHEMA["properties"].items():
        node = resolve_reference(node)
        if name == "rounds":
            sections[name] = iterate_rows(describe_round(node), "rounds.<name>.")
        elif "properties" in node:
            sections[name] = iterate_rows(node, f"{name}.")
        else:
            top_level_keys[name] = node
    sections = {"Top-level keys": iterate_rows({"properties": top_level_keys}, ""), **sections}
    tables = ("\n".join([f"## {title}", "", *TABLE_HEADER, *rows, ""]) for title, rows in sections.items())
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")

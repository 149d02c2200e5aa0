"""Converts a pydantic error to one line that names the key and the correction."""

import difflib
import reprlib
from typing import Any, get_args

from pydantic import BaseModel, ValidationError


def describe_validation_error(error: ValidationError, schema: type[BaseModel] | None = None) -> str:
    """Describe the first error. An unknown key of `schema` takes precedence, since it explains a missing one."""
    detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key = ".".join(str(part)[:100] for part in detail["loc"])
    if detail["type"] == "extra_forbidden" and schema is not None:
        return describe_unknown_key(key, _list_sibling_keys(schema, detail["loc"]))
    if detail["type"] == "missing":
        return f"{key} is missing: add it"
    if detail["type"] == "model_type":
        return f"{key or 'the file'} should hold keys and values, not {reprlib.repr(detail['input'])}"
    if key.endswith(".[key]"):
        return f"{key.removesuffix('.[key]')}: YAML does not read this name as text; rename it"
    cause = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(detail["input"], dict) and detail["type"] == "value_error":
        return f"{key}.{cause}".lstrip(".")
    return f"{key}: {cause}, not {reprlib.repr(detail['input'])}"


def describe_unknown_key(key: str, known: list[str]) -> str:
    matches = difflib.get_close_matches(key.rpartition(".")[2], known, n=1)
    escaped = key if key.isprintable() else ascii(key)
    return f"{escaped} is unknown: " + (f"did you mean {matches[0]}?" if matches else f"use {', '.join(known)}")


def _list_sibling_keys(section: Any, location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        section = get_args(section)[1] if get_args(section) else section.model_fields[part].annotation
    return list(section.model_fields)

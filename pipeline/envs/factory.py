"""Imports and calls the function that `env.id` names. Worker processes import this module, so it needs no torch."""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from pipeline.config.messages import describe_unknown_key, describe_validation_error
from pipeline.errors import ParleyError, create_import_error

TASKS = {
    "predator_prey": "PredatorPrey",
    "traffic_junction": "TrafficJunction",
    "spread": "Spread",
    "navigation": "Navigation",
    "secret": "Secret",
    "box_pushing": "BoxPushing",
    "speaker_listener": "create_env",
    "simple_reference": "create_env",
    "logs": "Logs",
}
YAML_1_1_LITERALS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}
# Python 3.14 would evaluate annotations, whose names may be imported only under TYPE_CHECKING.
SIGNATURE_OPTIONS: dict[str, Any] = (
    {"annotation_format": import_module("annotationlib").Format.STRING} if sys.version_info >= (3, 14) else {}
)


@dataclass(frozen=True)
class Factory:
    """`env.id` with its options, which can be pickled. `key` is the param that errors in the options name."""

    name: str
    options: dict[str, Any]
    key: str

    def __call__(self, **keywords: Any) -> Any:
        """Create an environment with the options, and with those `keywords` that the function declares."""
        function = _import_factory(self.name)
        keywords |= {"disable_env_checker": True}  # Gymnasium's checker expects one agent
        declared = {name: keywords[name] for name in keywords.keys() & get_parameters(function).keys()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Scenario kwargs")  # VMAS only warns of a misspelt option
                return function(**declared | self.options)
        except ValidationError as error:
            raise ParleyError(f"{self.key}.{describe_validation_error(error)}") from None
        except Exception as error:
            context = "env.id" if isinstance(error, ImportError) else f"{self.key}: {self.name} fails with them"
            raise _convert_error(error, context, self.name) from error

    def check_options(self) -> None:
        parameters = get_parameters(_import_factory(self.name))
        has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        for option, value in self.options.items():
            if not (parameter := parameters.get(option)) and not has_var_keyword:
                raise ParleyError(describe_unknown_key(f"{self.key}.{option}", list(parameters)))
            accepts_text = parameter and (isinstance(parameter.default, str) or "str" in str(parameter.annotation))
            if isinstance(value, str) and (literal := YAML_1_1_LITERALS.get(value.lower())) and not accepts_text:
                raise ParleyError(f"{self.key}.{option}: YAML reads {value} as text; write {literal}")


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, **SIGNATURE_OPTIONS).parameters


def _import_factory(name: str) -> Callable[..., Any]:
    if ":" not in name and name not in TASKS:
        raise ParleyError("env.id: " + describe_unknown_key(name, [*TASKS, "package.module:factory"]))
    module, _, attribute = name.partition(":")
    if module.endswith(".py"):
        raise ParleyError(f"env.id: name the module, not its file: {'.'.join(Path(module[:-3]).parts)}:{attribute}")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        factory = resolve_name(f"pipeline.tasks.{name}:{TASKS[name]}" if name in TASKS else name)
    except Exception as error:
        raise _convert_error(error, f"env.id: cannot import {name}", name) from error
    if not callable(factory):
        raise ParleyError(f"env.id: {name} is no function or class")
    return factory


def _convert_error(error: Exception, context: str, name: str) -> ParleyError:
    """Suggest installing an extra only if the whole package is missing."""
    cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error  # Gymnasium wraps it
    if isinstance(cause, ModuleNotFoundError) and cause.name and not find_spec(cause.name.partition(".")[0]):
        return create_import_error(cause, context, name)
    return ParleyError(f"{context}: {type(error).__name__}: {' '.join(str(error).split())}")

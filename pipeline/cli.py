"""The `parley` command. Each module of `stages` and `commands` is a subcommand, imported when it runs."""

import ast
import gc
import os
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from pipeline.errors import ParleyError, describe_error

OWN_PROCESS = "own process"  # the context's `obj`, if the process ends with the command
SECTIONS = {"stages": "Stages, which `dvc repro` runs for you", "commands": "Commands"}


def list_modules(package: str) -> list[Path]:
    return sorted((Path(__file__).parent / package).glob("[a-z]*.py"))


def import_permanently(name: str) -> ModuleType:
    """Import a module, and exclude the objects that exist so far from garbage collection.

    Importing torch creates several hundred thousand objects that live until exit. Scanning them during the import and
    again at exit takes a quarter of a short stage's time. The user's modules are imported later, and are not affected.
    """
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


class Parley(click.Group):
    """Lists its subcommands without importing them, so that `--help` does not import torch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.stem for package in SECTIONS for module in list_modules(package)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        for package in SECTIONS:
            if name in (module.stem for module in list_modules(package)):
                is_stage_process = package == "stages" and ctx.obj == OWN_PROCESS
                load_module = import_permanently if is_stage_process else import_module
                return getattr(load_module(f"pipeline.{package}.{name}"), name)
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for package, title in SECTIONS.items():
            sources = {module.stem: ast.parse(module.read_bytes()) for module in list_modules(package)}
            with formatter.section(title):
                formatter.write_dl([(name, ast.get_docstring(tree) or "") for name, tree in sources.items()])

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch, NumPy and Arrow read it on import
        try:
            address, parent_pid = os.environ.get("DVC_STAGE"), os.getppid()  # before the slow imports
            with (
                import_module("pipeline.supervision").supervise_stage(address, parent_pid) if address else nullcontext()
            ):
                return super().invoke(ctx)
        except (ParleyError, OSError, MemoryError, RuntimeError) as error:
            if message := describe_error(error):
                raise click.ClickException(message) from error
            raise


@click.group(cls=Parley, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="parley-marl")
def main() -> None:
    """Train teams of agents that learn what to tell each other, and when.

    Edit params.yaml or pick a preset, run `dvc repro`, and open data/report/index.html.
    """

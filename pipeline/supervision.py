"""Ends a stage when DVC dies, and fails it if an input changes, since DVC hashes the inputs after the command."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import psutil

from pipeline import project
from pipeline.config.loading import load_params, render_round_files
from pipeline.config.schema import PARAMS_FILE
from pipeline.config.sources import MODULES, render_digests
from pipeline.errors import ParleyError
from pipeline.storage import layout


@contextmanager
def supervise_stage(address: str, parent_pid: int) -> Iterator[None]:
    """`address` is DVC's name of the stage, such as `collect@open`."""
    threading.Thread(target=_exit_with_dvc, args=[address, parent_pid], daemon=True).start()
    name, _, round_name = address.rpartition(":")[2].partition("@")
    stage = project.read_stages(project.TEMPLATES / project.DVC_FILE).get(name)
    if stage is None or stage.get("always_changed"):
        yield
        return
    before, params = _stat_files([PARAMS_FILE]), load_params()
    logs = params.get_round(round_name).logs if round_name else ""
    variables = {"${env.source}": params.env.source, "${item.logs}": logs}
    paths = [Path(variables.get(dep, dep.replace("${key}", round_name))) for dep in stage["deps"]]
    modules = list(map(Path, json.loads(MODULES.read_bytes()))) if MODULES in paths else []
    inputs = [project.PACKAGE.parent / dep for dep in project.list_source(stage)] + modules
    inputs += [Path(value) for dep, value in variables.items() if dep in stage["deps"]]
    before |= _stat_files(inputs)

    derived = {layout.ROUNDS / file: text for file, text in render_round_files(params).items()}
    derived = {path: text for path, text in (derived | {MODULES: render_digests(modules)}).items() if path in paths}
    derived |= {path: project.render_stamp(stage) for path in layout.STAMPS.glob(name)}
    for path in (path for path, text in derived.items() if path.read_text(encoding="utf-8") != text):
        raise ParleyError(f"{path} is out of date, since an input changed after it was written; run `dvc repro`")
    yield
    changed = sorted({path for path, *_ in before ^ _stat_files([PARAMS_FILE, *inputs])})
    # Before `evaluate`, DVC has recorded the team. After an edit, a checkpoint may have trained on either version.
    if name == "evaluate" or (name.startswith("train_") and set(changed) - {PARAMS_FILE}):
        owner = f"{Path.cwd()}:{name.replace('evaluate', 'train_initiator')}@{round_name}"
        import_module("pipeline.storage.checkpoint_files").discard_checkpoints(owner)
    if changed:
        raise ParleyError(f"{changed[0]} changed while {address} ran, so its output is not recorded; run `dvc repro`")


def _stat_files(paths: list[Path]) -> set[tuple[Path, int, int]]:
    return {(file, file.stat().st_mtime_ns, file.stat().st_size) for path in paths for file in layout.list_files(path)}


def _exit_with_dvc(address: str, parent_pid: int) -> None:
    """DVC is the nearest ancestor without this `DVC_STAGE`. A shell may lie between."""
    with suppress(psutil.AccessDenied, StopIteration):
        with suppress(psutil.NoSuchProcess):
            dvc = next(parent for parent in psutil.Process().parents() if parent.environ().get("DVC_STAGE") != address)
            while os.getppid() == parent_pid and dvc in psutil.Process().parents():
                time.sleep(0.1)
        os._exit(1)

"""Reads the results of DVC's experiments, of all commits, and of the workspace."""

import hashlib
import io
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from dvc.config import Config
from ruamel.yaml import YAML, YAMLError

from pipeline.config.schema import NO_FILE
from pipeline.errors import ParleyError
from pipeline.storage import layout

IGNORED_STAGES = ("stamp", "validate", "robustness", "report")  # their dependencies are not part of a setting


@dataclass
class Run:
    name: str
    params: dict[str, Any]  # by dotted key
    code: dict[str, str]  # the hash of each source file, and of each of the user's files
    metrics: dict[str, dict[str, Any]]  # by round
    learning: dict[str, pd.DataFrame]  # by round

    @property
    def version(self) -> int:
        return min(metrics.get("version", 1) for metrics in self.metrics.values())


def read_runs(version: int | None, warn: Callable[[str], None]) -> list[Run]:
    """Return the finished runs, oldest first, and `warn` about all others. Without `version`, a mixture is an error."""
    runs, excluded = {}, {}
    for name, revision, state in _list_revisions():
        lock = _read_tracked_file(revision, "dvc.lock")
        if state == "commit" and (not lock or lock in runs):
            continue
        try:
            if state not in ("commit", "success"):
                raise ParleyError(state)
            runs[lock] = read_run(name, revision)
        except (ParleyError, OSError, YAMLError, KeyError, TypeError) as error:
            reason = str(error) if isinstance(error, ParleyError) else "its params.yaml or dvc.lock cannot be read"
            excluded[lock if state == "commit" else name] = f"Left out: {name}, {reason}"
    for key in excluded:
        if key not in runs:  # a commit that only inherits the lock of a finished run is not a run
            warn(excluded[key])
    selected = [run for run in runs.values() if version in (None, run.version)]
    if len(examples := {run.version: run.name for run in selected}) > 1:
        found = " and ".join(f"version {number} ({name})" for number, name in examples.items())
        raise ParleyError(f"metrics.json has {found}, which count messages differently: add --metrics-version N")
    return selected


def _list_revisions() -> list[tuple[str, str | None, str]]:
    """Return each one's name, git revision and state, oldest first. The workspace counts as the newest commit."""
    command = [sys.executable, "-m", "dvc", "exp", "show", "-A", "--json"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise ParleyError(f"DVC cannot list experiments here: {' '.join(result.stderr.split())}")
    found = []
    for commit in reversed(json.loads(result.stdout)[1:]):
        found.append((commit, f"commit {commit['rev'][:7]}", "commit"))
        for experiment in reversed(commit["experiments"] or []):
            revision, state = experiment["revs"][0], (experiment["executor"] or {}).get("state", "success")
            found.append((revision, experiment["name"] or revision["rev"][:7], state))
    found.sort(key=lambda entry: (entry[0]["data"] or {}).get("timestamp") or "")
    return [*((name, revision["rev"], state) for revision, name, state in found), ("workspace", None, "commit")]


def _read_tracked_file(revision: str | None, path: str) -> bytes:
    """Return no bytes if the file is absent. DVC's file system would first index the whole revision."""
    if revision is None:
        return Path(path).read_bytes() if Path(path).exists() else b""
    return subprocess.run(["git", "show", f"{revision}:./{path}"], capture_output=True).stdout


def get_cache_directory() -> Path:
    return Path(Config(".dvc")["cache"].get("dir", ".dvc/cache")).absolute()


def read_run(name: str, revision: str | None) -> Run:
    """Read the workspace if `revision` is None."""
    values, lock = (YAML(typ="safe").load(_read_tracked_file(revision, file)) for file in ("params.yaml", "dvc.lock"))
    params, rounds = dict(_flatten_params(values)), list(values["rounds"])
    current = {key: stage for key, stage in lock["stages"].items() if key.partition("@")[2] in ("", *rounds)}
    stages = [stage for key, stage in current.items() if key not in IGNORED_STAGES]
    outputs = {file["path"]: file["md5"] for stage in current.values() for file in stage.get("outs", [])}
    # A run that was stopped, or was given targets, inherits the other stages' results from an earlier one.
    hashes = {(file["path"], file["md5"]) for stage in stages for file in stage.get("deps", [])} | {*outputs.items()}
    used = [pair for stage in stages for pair in _flatten_params(stage.get("params", {}).get("params.yaml", {}))]
    is_stale = len(dict(hashes)) < len(hashes) or any(params.get(key) != value for key, value in used)
    if is_stale or any(f"evaluate@{round_}" not in current for round_ in rounds):
        raise ParleyError("unfinished: not all its stages ran")

    def read_file(round_name: str, file_name: str) -> io.BytesIO:
        path = (layout.RESULTS / round_name / file_name).as_posix()
        file = get_cache_directory() / "files/md5" / outputs[path][:2] / outputs[path][2:]
        if revision is None and Path(path).exists():
            file = Path(path)
        if not file.exists():
            raise ParleyError(f"{path} is not in DVC's cache: run `dvc fetch -A` and `dvc exp pull origin -A`")
        content = file.read_bytes()
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != outputs[path]:
            raise ParleyError(f"{path} does not match its checksum in dvc.lock")
        return io.BytesIO(content)

    derived = {file["path"] for stage in stages for file in stage["outs"]} | {NO_FILE, layout.VALID.as_posix()}
    inputs = {file["path"] for stage in stages for file in stage.get("deps", [])} - derived
    code = {path: md5 for path, md5 in hashes if path in inputs and not path.startswith(layout.ROUNDS.as_posix())}
    metrics = {round_: json.load(read_file(round_, "metrics.json")) for round_ in rounds}
    learning = {round_: pd.read_csv(read_file(round_, "learning.csv"), converters={"round": str}) for round_ in rounds}
    return Run(name, params, code, metrics, learning)


def _flatten_params(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten_params(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]

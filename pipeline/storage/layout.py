"""The paths that stages read and write, atomic replacement of an output, and checksums."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pipeline.errors import ParleyError

DATA = Path("data")
VALID = DATA / "valid"
ROUNDS = DATA / "rounds"
ROLLOUTS = DATA / "rollouts"
ADVANTAGES = DATA / "advantages"
CHANNEL = DATA / "channel"
TEAMS = DATA / "teams"
RESULTS = DATA / "results"
REPORT = DATA / "report"
EXPORT = DATA / "export"
COMPARISON = DATA / "comparison"
ROBUSTNESS = DATA / "robustness"
SWEEP = DATA / "sweep"
EVENTS = DATA / "tensorboard"
STAMPS = DATA / "stamps"
CHECKPOINTS = DATA / ".snapshots"
STAGING = DATA / ".staging"

IGNORED_NAMES = {"__pycache__", ".DS_Store"}
_PART_FILES = r"part-\d+\.parquet|_manifest\.json"
_TEAM_FILES = r"team\.json|weights\.safetensors|learning\.csv|(provenance|import)\.json"
OUTPUT_FILES = {
    ROLLOUTS: _PART_FILES,
    ADVANTAGES: _PART_FILES,
    CHANNEL: rf"{_TEAM_FILES}|experience/part-\d+\.parquet",
    TEAMS: _TEAM_FILES,
    RESULTS: r"(metrics|summary|replay)\.json|(curve|learning)\.csv|messages\.parquet|\.gitignore",
    ROBUSTNESS: r"robustness\.json",
    SWEEP: r"index\.html|table\.tex|[a-z_]+\.(parquet|svg|pdf)",
    ROUNDS: r"[a-z0-9_]+\.json",
    STAMPS: r"[a-z_]+",
    EXPORT: r"(think|integrate|act)\.onnx|manifest\.json|agent_runtime\.py",
    REPORT: r"index\.html|replay\.svg",
    COMPARISON: r"table\.(csv|tex)|marl_eval\.json|plot\.svg",
    DATA: _TEAM_FILES,  # a team that is imported from a path with `..`
}
"""The files that any version writes to an output under each path, as a regular expression. The first match applies."""


def get_start_directory(start: str) -> Path:
    """Return the dependency that dvc.yaml declares for a round's `start`: a round's team, or an imported copy."""
    return Path(os.path.normpath(f"{TEAMS}/{start}"))


@contextmanager
def write_output(directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces `directory` if the block succeeds.

    A second writer waits for the first. A `directory` that holds a file which Parley did not write is an error.
    """
    _check_replaceable(directory)
    target = directory.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = target.with_name(f".{target.name}")  # a rename cannot cross file systems
    if target.parent.is_relative_to(data := DATA.resolve()) and target.parent.stat().st_dev == data.stat().st_dev:
        prefix = data / STAGING.name / target.relative_to(data)  # outside the directories that DVC hashes
    staging, previous = Path(f"{prefix}.new"), Path(f"{prefix}.old")

    def clean_up() -> None:
        if previous.exists() and staging.exists() and not target.exists():  # interrupted between the two renames
            previous.rename(target)
        for path in (previous, staging):
            shutil.rmtree(path, ignore_errors=True)

    lock = FileLock(f"{prefix}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process to finish writing {directory}", file=sys.stderr, flush=True)
        lock.acquire()
    try:
        clean_up()
        staging.mkdir()
        yield staging
        _check_replaceable(directory)
        if target.exists():
            target.rename(previous)
        staging.rename(target)
    finally:
        clean_up()
        lock.release()


def _check_replaceable(directory: Path) -> None:
    absolute = directory.absolute()
    pattern = next((files for root, files in OUTPUT_FILES.items() if absolute.is_relative_to(root.absolute())), "")
    for path in list_files(directory):
        is_output = pattern and re.fullmatch(pattern, path.relative_to(directory).as_posix())
        if not is_output or (path.suffix == ".parquet" and not _has_parley_header(path)):
            raise ParleyError(f"cannot replace {directory}: Parley did not write {path}; move or delete that file")


def _has_parley_header(path: Path) -> bool:
    import pyarrow.parquet as pq  # most stages do not need it

    try:
        return b"parley" in (pq.read_schema(path).metadata or {})
    except (OSError, ValueError):
        return (path.parent / "_manifest.json").exists()  # a damaged part


def move_to_backup(path: Path) -> Path:
    """Rename `path` by appending `.bak` until the name is unused."""
    backup = path
    while backup.exists():
        backup = backup.with_name(f"{backup.name}.bak")
    return path.rename(backup)


def list_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the files under it, following symbolic links."""
    files = [path, *(parent / name for parent, _, names in path.walk(follow_symlinks=True) for name in names)]
    return sorted(file for file in files if file.is_file() and IGNORED_NAMES.isdisjoint(file.parts))


def compute_digest(path: Path) -> str:
    """Hash the relative names and the contents of `list_files(path)`."""
    digest = hashlib.sha256()
    for file in list_files(path):
        digest.update(file.relative_to(path).as_posix().encode() + _hash_file(file))
    return digest.hexdigest()


def compute_checksums(directory: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the SHA-256 of each named file of `directory`."""
    return {name: _hash_file(directory / name).hex() for name in names}


def verify_checksums(directory: Path, checksums: Mapping[str, str]) -> None:
    """Raise an error that names the first file that is missing, or differs from its entry of `compute_checksums`."""
    if not isinstance(checksums, Mapping):
        raise ParleyError(f"{directory} is damaged: its checksums are missing")
    for name, expected in checksums.items():
        if not (path := directory / name).is_file():
            raise ParleyError(f"{path} is missing; restore it, or rerun the stage that writes it")
        if _hash_file(path).hex() != expected:
            raise ParleyError(f"{path} is damaged: its checksum differs; restore it, or rerun the stage that writes it")


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def read_json(path: Path, description: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ParleyError(f"{path} does not hold {description}: {error}") from None


def read_versioned(path: Path, kind: str, max_version: int) -> tuple[int, dict[str, Any]]:
    return parse_header(read_json(path, f"Parley's {kind}"), path, kind, max_version)


def parse_header(header: Any, path: Path, kind: str, max_version: int) -> tuple[int, dict[str, Any]]:
    """Check `format` and `version`, and return the version and the other entries of `header`."""
    if not isinstance(header, dict) or header.pop("format", None) != f"parley.{kind}":
        raise ParleyError(f"{path} holds no {kind} that Parley wrote")
    if (version := header.pop("version", None)) not in range(1, max_version + 1):
        raise ParleyError(f"{path} has format version {version}, and this Parley reads up to {max_version}: upgrade it")
    return version, header

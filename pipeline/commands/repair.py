"""Repair DVC's own files after a kill."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import click
import psutil
from dvc.config import Config
from dvc.lock import LockError, make_lock
from dvc.schema import COMPILED_LOCKFILE_SCHEMA
from dvc.utils.serialize import dumps_yaml, loads_yaml

from pipeline.errors import ParleyError
from pipeline.storage import layout

LOCK_FILE, RWLOCK_FILE = Path("dvc.lock"), Path(".dvc/tmp/rwlock")


@click.command()
def repair() -> None:
    """Delete an abandoned .dvc/tmp/rwlock and incomplete run cache entries, and rebuild a truncated dvc.lock.

    The lock keeps its complete entries, and takes the others from the last commit. `dvc repro` restores the remaining
    finished stages from its run cache.
    """
    if not Path(".dvc").is_dir():
        raise ParleyError(".dvc is missing: go to the project's directory")
    RWLOCK_FILE.parent.mkdir(exist_ok=True)
    try:
        with make_lock(str(RWLOCK_FILE.with_name("lock"))):
            _remove_rwlock()
            remove_incomplete_runs()
            text = LOCK_FILE.read_text("utf-8", "replace") if LOCK_FILE.exists() else None
            if text is not None and not _parse_stages(text):
                committed = subprocess.run(["git", "show", f"HEAD:./{LOCK_FILE}"], capture_output=True).stdout.decode()
                stages = _parse_stages(committed)
                for entry in re.split(r"(?m)^(?=  \S)", text)[1:-1]:  # the last may be incomplete
                    stages |= _parse_stages(f"schema: '2.0'\nstages:\n{entry}")
                backup = layout.move_to_backup(LOCK_FILE)
                if stages:
                    LOCK_FILE.write_bytes(dumps_yaml({"schema": "2.0", "stages": stages}).encode())
                click.echo(f"Rebuilt {LOCK_FILE} with {len(stages)} stages. The damaged file is now {backup}.")
    except LockError:
        raise ParleyError("DVC is running in this project; wait for it, or stop it") from None


def _remove_rwlock() -> None:
    """A process that started after the file was written has only reused the id of its owner."""
    for pid in re.findall(rb'"pid": (\d+),', RWLOCK_FILE.read_bytes()) if RWLOCK_FILE.exists() else []:
        with suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < RWLOCK_FILE.stat().st_mtime + 1:
                raise LockError(pid)
    RWLOCK_FILE.unlink(missing_ok=True)


def remove_incomplete_runs() -> None:
    """DVC creates an entry's directory before its file, and later fails on a directory without one."""
    for directory in Path(Config(".dvc")["cache"].get("dir", ".dvc/cache")).glob("runs/*/*/"):
        for file in directory.glob("*.tmp"):
            file.unlink()
        with suppress(OSError):
            directory.rmdir()


def _parse_stages(text: str) -> dict[str, object]:
    with suppress(Exception):  # YAML's errors and the schema's have no other common base
        return dict(COMPILED_LOCKFILE_SCHEMA(loads_yaml(text))["stages"]) if text.endswith("\n") else {}
    return {}

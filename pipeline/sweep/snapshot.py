"""A copy of the project for experiments to run in, and the git commits that record them.

DVC's own queue would stash and reset the workspace for each experiment, and hide untracked files from it.
"""

import os
import shutil
import subprocess
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from dvc.repo.experiments.refs import ExpRefInfo

from pipeline.config.schema import NO_FILE, PARAMS_FILE, SCRATCH, Params
from pipeline.errors import ParleyError
from pipeline.storage import layout

LOCK_FILE = Path("dvc.lock")
IDENTITY = "-c", "user.name=Parley", "-c", "user.email=parley@localhost"


class Snapshot:
    """Tracked files and Python modules are copied. Other untracked files, and data that params name, are linked."""

    def __init__(self, directory: Path, grid: Iterable[Params]) -> None:
        self.directory = directory
        try:
            self.baseline = _run_git("rev-parse", "--verify", "HEAD")
        except ParleyError:
            raise ParleyError("experiments need a git commit: run `git init`, `git add .` and `git commit`") from None
        self.commit = _run_git("stash", "create") or self.baseline  # this changes neither the workspace nor the stash
        tracked, untracked = _list_files("--cached"), _list_files("--others", "--exclude-standard")
        data = {file for path in _list_data_paths(grid) for file in layout.list_files(path)}
        for file in (tracked | untracked | data) - {LOCK_FILE}:
            (copy := directory / file).parent.mkdir(parents=True, exist_ok=True)
            if file == PARAMS_FILE or file.suffix == ".py" or (file in tracked and not file.is_symlink()):
                shutil.copy(file, copy)
            else:
                copy.symlink_to(file.resolve())

    def create_checkout(self, directory: Path, params_text: str) -> None:
        shutil.copytree(self.directory, directory, symlinks=True)
        (directory / PARAMS_FILE).write_text(params_text, encoding="utf-8")

    def record_experiment(self, name: str, checkout: Path, rounds: Iterable[str]) -> tuple[str, str]:
        """Commit a finished checkout as DVC would, and return the experiment's name and revision.

        An identical experiment is reused. A different one keeps its name, and the new one gets a suffix.
        """
        results = (layout.RESULTS / round_ / file for round_ in rounds for file in ("summary.json", "curve.csv"))
        files, prefix = [PARAMS_FILE, LOCK_FILE, *results], _run_git("rev-parse", "--show-prefix")
        blobs = _run_git("hash-object", "-w", "--no-filters", *(str(checkout / file) for file in files)).split()
        index = {"GIT_INDEX_FILE": str(checkout.absolute() / ".dvc/index")}
        _run_git("read-tree", self.commit, **index)
        entries = (f"100644,{blob},{prefix}{file.as_posix()}" for blob, file in zip(blobs, files, strict=True))
        _run_git("update-index", "--add", *(part for entry in entries for part in ("--cacheinfo", entry)), **index)
        tree = _run_git("write-tree", **index)
        for unique_name in (f"{name}-{number}" if number > 1 else name for number in count(1)):
            ref = str(ExpRefInfo(self.baseline, unique_name))
            if _run_git("for-each-ref", "--format=%(tree)", ref) == "":
                _run_git("update-ref", ref, _run_git("commit-tree", "-p", self.baseline, "-m", unique_name, tree))
            if _run_git("rev-parse", f"{ref}^{{tree}}") == tree:
                break
        return unique_name, _run_git("rev-parse", ref)


def _list_data_paths(grid: Iterable[Params]) -> set[Path]:
    """Return the relative paths that the params name. Git may ignore them."""
    paths = set()
    for params in grid:
        for round_ in params.rounds.values():
            paths |= {params.env.source, round_.logs, *({round_.start} - {SCRATCH, *params.rounds})}
    relative_paths = {Path(os.path.normpath(path)) for path in paths - {NO_FILE} if not Path(path).is_absolute()}
    for path in (path for path in relative_paths if ".." in path.parts):
        raise ParleyError(f"{path} is outside the project, and experiments run elsewhere: give its absolute path")
    return relative_paths


def _list_files(*options: str) -> set[Path]:
    """A submodule or nested repository is listed as a directory, whose files are all included."""
    paths = (Path(name) for name in _run_git("ls-files", "-z", *options).split("\0") if name)
    return {file for path in paths for file in layout.list_files(path) if ".git" not in file.parts}


def _run_git(*arguments: str, **variables: str) -> str:
    result = subprocess.run(["git", *IDENTITY, *arguments], capture_output=True, env=os.environ | variables)
    if result.returncode:
        raise ParleyError(f"git {arguments[0]} failed: {' '.join(os.fsdecode(result.stderr).split())}")
    return os.fsdecode(result.stdout).rstrip("\n")

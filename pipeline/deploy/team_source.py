"""Finds the team that `parley export` names, with the commit and the evaluation that belong to it."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pipeline.analysis.results import Result, read_result
from pipeline.errors import ParleyError
from pipeline.storage import layout
from pipeline.storage.teams import CONFIG, WEIGHTS

DEFAULT_ROUND = "gated"


class TeamSource(NamedTuple):
    directory: Path
    export_name: str
    commit: str | None = None
    has_uncommitted_changes: bool | None = None
    experiment: str | None = None

    def read_evaluation(self) -> Result:
        """Raise `ParleyError` unless `evaluate` measured exactly this team's files."""
        if not (project_directory := _find_project(self.directory)):
            raise ParleyError(f"{self.directory} is not in a project's {layout.TEAMS}, so it has no evaluation")
        name, checksums = self.directory.name, layout.compute_checksums(self.directory, [CONFIG, WEIGHTS])
        with chdir(project_directory):
            result = read_result(name, is_silent=False)
        if result.metrics.get("team_checksums") != checksums:
            raise ParleyError(f"{layout.RESULTS / name} describes another team; run `parley evaluate {name}`")
        return result


@contextmanager
def open_team_source(name: str) -> Iterator[TeamSource]:
    """`name` is a round, else a team's directory, else `EXPERIMENT` or `EXPERIMENT:ROUND`."""
    for path in (layout.TEAMS / name, Path(name)):
        if (path / CONFIG).is_file():
            directory = path.absolute() if _find_project(path.absolute()) else path.resolve()
            yield TeamSource(directory, directory.name, *_read_commit(_find_project(directory)))
            return
    with TemporaryDirectory() as project_directory:
        yield _copy_experiment(name, Path(project_directory))


def _find_project(team_directory: Path) -> Path | None:
    return team_directory.parents[2] if team_directory.parent.parts[-2:] == layout.TEAMS.parts else None


def _read_commit(project_directory: Path | None) -> tuple[str | None, bool | None]:
    """Return HEAD, and whether a tracked file differs from it. Both are None without a project in git."""
    if project_directory:
        git = ["git", "--no-optional-locks", "-C", str(project_directory)]
        with suppress(FileNotFoundError, subprocess.CalledProcessError):
            commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True, stderr=subprocess.DEVNULL)
            changes = subprocess.check_output([*git, "status", "--porcelain", "--untracked-files=no", "."])
            return commit.strip(), bool(changes)
    return None, None


def _copy_experiment(name: str, project_directory: Path) -> TeamSource:
    """Copy a round's team and results from DVC's cache, without touching the workspace."""
    from dvc.api import DVCFileSystem  # other exports do not require DVC
    from dvc.exceptions import DvcException
    from dvc.scm import SCM, resolve_rev

    experiment, _, round_name = name.partition(":")
    round_name = round_name or DEFAULT_ROUND
    try:
        with SCM(".") as repository:
            commit = resolve_rev(repository, experiment)
        files = DVCFileSystem(rev=commit, skip_instance_cache=True)
    except DvcException as error:
        expected = f"a round in {layout.TEAMS}, a directory with {CONFIG}, or a DVC experiment"
        raise ParleyError(f"{name} is not {expected}: {' '.join(str(error).split())}") from None
    team_path, result_path = (layout.TEAMS / round_name).as_posix(), (layout.RESULTS / round_name).as_posix()
    if not files.exists(team_path):
        rounds = [Path(path).name for path in files.glob(f"{layout.TEAMS.as_posix()}/*")]
        raise ParleyError(f"{experiment} has no round {round_name}; use {experiment}:ROUND with one of {rounds}")
    try:
        files.get(team_path, str(project_directory / team_path), recursive=True)
        layout.compute_checksums(project_directory / team_path, [CONFIG, WEIGHTS])  # `get` may skip a missing file
    except (OSError, DvcException):
        raise ParleyError(f"{team_path} of {experiment} is not in DVC's cache: run `dvc exp pull origin -A`") from None
    with suppress(OSError, DvcException):  # `read_evaluation` reports what is missing
        files.get(result_path, str(project_directory / result_path), recursive=True)
    export_name = re.sub(r"[^\w.-]", "_", f"{experiment}-{round_name}")
    return TeamSource(project_directory / team_path, export_name, commit, False, experiment)

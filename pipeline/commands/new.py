"""Create a DVC project that runs the installed Parley."""

import shutil
import subprocess
from pathlib import Path

import click

from pipeline import project, starter
from pipeline.config.loading import load_params
from pipeline.config.presets import list_presets, read_preset, render_params
from pipeline.config.schema import PARAMS_FILE, Params
from pipeline.errors import ParleyError
from pipeline.storage import layout


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--preset", type=click.Choice(list_presets()), metavar="NAME", help="Instead of the example task.")
@click.option("--upgrade", is_flag=True, help="Update an existing project. Replaced files are kept as .bak.")
def new(directory: Path, preset: str | None, upgrade: bool) -> None:
    """Make DIR a git repository with dvc.yaml and params.yaml, in which `dvc repro` runs.

    It also gets a README, a pyproject.toml that pins this Parley, and example_task.py. No file is overwritten.
    """
    values = read_preset(preset) if preset else starter.create_example_params()
    files = {name: source.read_bytes() for name, source in project.COPIED_FILES.items()}
    files[project.DVC_FILE] = project.render_installed_pipeline()
    files[PARAMS_FILE] = render_params(Params.model_validate(values)).encode()
    if upgrade:
        return _upgrade_project(directory, files)
    required_names = [*files] if preset else [*files, starter.EXAMPLE_TASK]
    files |= starter.render_starter_files(values["env"])
    existing_names = [name for name in files if (directory / name).exists(follow_symlinks=False)]
    for name in (name for name in existing_names if name in required_names):
        raise ParleyError(f"{directory / name} exists already; name a new directory")
    if not shutil.which("git"):
        raise ParleyError("DVC requires git, which is not installed")
    for name in existing_names:
        click.echo(f"Kept the existing {directory / name}.")
        del files[name]
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    if not (directory / ".git").exists():  # `dvc exp run` requires a commit
        git = ["git", "-c", "user.name=Parley", "-c", "user.email=parley@localhost", "-c", "commit.gpgsign=false"]
        for arguments in (["init", "-q"], ["add", "-f", *map(str, files)], ["commit", "-qnm", "Create the project"]):
            subprocess.run([*git, *arguments], cwd=directory, check=True)
    click.echo(f"Next: go to {directory} and run `dvc repro`.")


def _upgrade_project(directory: Path, files: dict[Path, bytes]) -> None:
    if not (dvc_file := directory / project.DVC_FILE).exists() or "stamp" not in project.read_stages(dvc_file):
        raise ParleyError(f"{directory} is not a project that `parley new` created")
    for name in (project.DVC_FILE, project.PLOT, Path(".dvcignore")):
        old = (directory / name).read_bytes() if (directory / name).exists() else b""
        added = [line for line in files[name].splitlines() if line not in old.splitlines()]
        content = b"\n".join([*old.splitlines(), *added, b""]) if name.name == ".dvcignore" else files[name]
        if old and not content.startswith(old):
            click.echo(f"The old {name} is now {layout.move_to_backup(directory / name)}.")
        (directory / name).write_bytes(content)
    load_params(directory / PARAMS_FILE)  # its error lists the upgrade steps

"""Record which source is installed, in a project from `parley new`."""

import click

from pipeline import project
from pipeline.errors import ParleyError
from pipeline.storage import layout


@click.command()
def stamp() -> None:
    """Write data/stamps, with a hash of the installed source of each stage.

    Stages depend on their stamps, so an upgrade reruns those that it affects.
    """
    if not project.DVC_FILE.exists():
        raise ParleyError(f"{project.DVC_FILE} is missing: go to the project's directory, or run `parley new`")
    project_stages = project.read_stages(project.DVC_FILE)
    with layout.write_output(layout.STAMPS) as directory:
        for name, stage in project.read_stages(project.TEMPLATES / project.DVC_FILE).items():
            entries = [entry for key in ("params", "deps") for entry in project_stages.get(name, {}).get(key, [])]
            for entry in (*stage.get("params", []), *stage["deps"]):
                if entry not in entries + project.list_source(stage):
                    raise ParleyError(f"{project.DVC_FILE}: {name} now needs {entry}; run `parley new --upgrade .`")
            (directory / name).write_bytes(project.render_stamp(stage).encode())

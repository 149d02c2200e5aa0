"""The locks, and behavior that depends on the Python version or on file permissions."""

import os
import re
import stat
import sys
import tomllib

import pytest

from tests.helpers import ROOT, TINY, create_env

FACTORY_SOURCE = """
from typing import TYPE_CHECKING

from pipeline.tasks.secret import Secret

if TYPE_CHECKING:
    from pipeline.envs.contract import Env
    from pipeline.params import Agents


def create_env(agents: Agents, label: str) -> Env:
    return Secret(agents=agents)
"""


@pytest.mark.parametrize("path", ["uv.lock", "benchmarks/peer_environment/uv.lock"])
def test_lock_contains_no_mirror_address_or_local_path(path):
    text = (ROOT / path).read_text()
    assert set(re.findall(r"\w+://[^/\"]*", text)) == {"https://pypi.org", "https://files.pythonhosted.org"}
    assert not re.search(r'= "/', text)
    sources = [package["source"] for package in tomllib.loads(text)["package"]]
    assert [source for source in sources if "registry" not in source] in ([{"editable": "."}], [{"virtual": "."}])


def test_no_error_or_document_installs_parley_by_name():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("pipeline/**/*.py")]:
        assert not re.search(r"(install|add) ['\"]?parley-marl", path.read_text()), path


@pytest.mark.skipif(sys.version_info < (3, 14), reason="requires deferred evaluation of annotations")
def test_factory_annotations_may_name_type_checking_imports(tmp_path, monkeypatch):
    (tmp_path / "annotated_factory.py").write_text(FACTORY_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    # The `str` annotation must still permit the value "none", which is otherwise refused as a mistyped null.
    assert create_env("annotated_factory:create_env", agents=4, label="none").env.agents == 4


def test_saved_team_is_readable_by_other_users(project):
    """`safetensors.torch.save_file` would create the weights with mode 0600, whatever the umask."""
    project.configure(TINY)
    previous_umask = os.umask(0o022)
    try:
        project.run("initialize")
    finally:
        os.umask(previous_umask)
    directory = project.path / "data/teams/scratch"
    assert stat.S_IMODE(directory.stat().st_mode) == 0o755
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o644}

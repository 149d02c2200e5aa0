import sys

import pytest
import torch
from hypothesis import settings

from tests.helpers import SHORT_RUN, Project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the tests themselves run in parallel


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def restore_module_path(monkeypatch):
    """A stage adds its project to `sys.path`, and later stages would search each of them for the user's modules."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """`SHORT_RUN`, run to its end. A test that changes anything works on a `copy`."""
    project = Project(tmp_path_factory.mktemp("finished"))
    project.configure(SHORT_RUN)
    project.repro()
    return project


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")

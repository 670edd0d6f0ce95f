import pytest

from polypath.machine.calls import in_this_process
from polypath.search import runner


@pytest.fixture
def monkeypatch(monkeypatch):
    """A worker would not see a patch, so a test that makes one does its work in this process."""
    monkeypatch.setattr(runner, "can_fork", lambda: True)  # pytest-xdist's thread holds no lock
    with in_this_process():
        yield monkeypatch

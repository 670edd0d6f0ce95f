import pytest
from hypothesis import settings

from support import SHARED, Files

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def shared():
    """Other people's benchmarks, which are not part of the repository."""
    if not (SHARED / "cases").is_dir():
        pytest.skip("there is no ../shared")
    return SHARED

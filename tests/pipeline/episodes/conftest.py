import pytest

from tests.pipeline.episodes.rig import make_caller


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return make_caller(tmp_path_factory.mktemp("caller"))

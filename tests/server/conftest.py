import pytest

from tests.server.support import serving
from tests.server.toy import Toy


@pytest.fixture
def toy(tmp_path):
    """A model with an export at `tmp_path / "export"`."""
    toy = Toy()
    toy.export(tmp_path / "export")
    return toy


@pytest.fixture(scope="module")
def shared_toy(tmp_path_factory):
    toy = Toy()
    toy.export(tmp_path_factory.mktemp("toy") / "export")
    return toy


@pytest.fixture(scope="module")
def toy_server(shared_toy):
    """A server of `shared_toy`, for the tests that change neither."""
    with serving(shared_toy.newest, poll_seconds=1) as server:
        yield server

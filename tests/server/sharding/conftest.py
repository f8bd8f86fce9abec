import pytest

from tests.server.sharding.support import Launcher, Model


@pytest.fixture
def model(tmp_path):
    return Model(tmp_path)


@pytest.fixture
def launcher():
    launcher = Launcher()
    yield launcher
    launcher.kill()

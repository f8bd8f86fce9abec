import sys
from importlib import metadata

import pytest

from sharded_tbe._util.extras import require_torchrec


def test_a_missing_torchrec_names_the_install_command(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(ImportError, match=r'engine: fbgemm needs.*pip install "\.\[torchrec\]"'):
        require_torchrec("engine: fbgemm")


@pytest.mark.parametrize("version", ["1.4.0", "1.10.0", "2.6.1", "2026.3.1+cpu"])
def test_an_unsupported_version_names_the_supported_ones(monkeypatch, version):
    monkeypatch.setattr(metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=r"Supported: torchrec 1\.6.*1\.8.*1\.9") as raised:
        require_torchrec("sharding")
    assert version in str(raised.value)


def test_an_fbgemm_that_does_not_load_is_explained(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "1.8.0")
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    with pytest.raises(ImportError, match=r"(?s)failed to load.*fbgemm_gpu.*pip install"):
        require_torchrec("sharding")

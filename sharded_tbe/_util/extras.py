"""The check that the optional TorchRec extra is installed, in a supported version."""

import importlib
from importlib import metadata

from sharded_tbe.errors import DependencyError

# TorchRec's minor version -> the releases that it was built for. Sharders extend private classes.
SUPPORTED = {
    "1.6": "torchrec 1.6 (fbgemm-gpu 1.6, torch 2.11)",
    "1.8": "torchrec 1.8 (fbgemm-gpu 1.8, torch 2.13)",
    "1.9": "torchrec 1.9 (fbgemm-gpu 1.9, torch 2.14)",
}
INSTALL = (
    'In a clone of sharded-tbe, run `pip install ".[torchrec]"` on a machine with an NVIDIA '
    "driver, or `scripts/setup` on any machine."
)


def require_torchrec(purpose: str) -> None:
    """Import TorchRec and FBGEMM, or raise an ImportError that says how to get them."""
    supported = f"Supported: {'; '.join(SUPPORTED.values())}."
    try:
        version = metadata.version("torchrec")
    except metadata.PackageNotFoundError:
        raise DependencyError(
            f"{purpose} needs TorchRec and FBGEMM, which are not installed. {INSTALL}"
        ) from None
    if ".".join(version.split(".")[:2]) not in SUPPORTED:
        raise DependencyError(f"{purpose} cannot use torchrec {version}. {supported} {INSTALL}")
    try:
        importlib.import_module("fbgemm_gpu")
        importlib.import_module("torchrec")
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        raise DependencyError(
            f"{purpose} needs TorchRec and FBGEMM, which failed to load: {error}\n"
            f"{supported} {INSTALL}"
        ) from error

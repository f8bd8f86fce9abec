import os
import subprocess
import sys
from pathlib import Path

import torch


def run_interpreted(module, folder):
    """What `python -m module FILE` saves under Triton's interpreter, which is chosen on import."""
    path = folder / "results.pt"
    subprocess.run(
        [sys.executable, "-m", module, path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        check=True,
    )
    return torch.load(path)

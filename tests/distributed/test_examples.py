"""The TorchRec examples run under torchrun, and learn."""

import re

import pytest
import torch

from sharded_tbe import checkpoint
from tests.distributed.launch import ROOT, torchrun

pytest.importorskip("torchrec")

pytestmark = pytest.mark.slow


def losses(device, script, *arguments):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the examples take the GPU")
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    run = torchrun(ranks, script, *arguments)
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]


def test_the_one_line_changes_no_loss(device, tmp_path):
    script = ROOT / "examples" / "torchrec_dlrm.py"
    line = "        sharders=get_sharders(),  # the one line\n"
    assert line in script.read_text()
    (tmp_path / "stock.py").write_text(script.read_text().replace(line, ""))
    ours = losses(device, script)
    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(losses(device, tmp_path / "stock.py"), abs=0.01)


def test_the_sequence_model_learns_and_saves(device, tmp_path):
    curve = losses(device, ROOT / "examples" / "torchrec_sequence.py", tmp_path / "saved")
    assert curve[-1] < 0.8 * curve[0]
    assert checkpoint.Reader(tmp_path / "saved").tables["history"].shape == (100_000, 16)


def test_the_graphed_tower_changes_no_loss(device, tmp_path):
    script = ROOT / "examples" / "torchrec_graphed.py"
    curve = losses(device, script)
    assert curve[-1] < 0.8 * curve[0]
    if device == "cuda":
        line = "tower = graphed(tower, device)"
        assert line in script.read_text()
        (tmp_path / "eager.py").write_text(script.read_text().replace(line, "pass"))
        assert curve == pytest.approx(losses(device, tmp_path / "eager.py"), abs=2e-4)

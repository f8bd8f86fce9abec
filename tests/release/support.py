"""What is done to a release's files: once by that release, and again by the tests."""

import subprocess
import sys

import torch

from sharded_tbe import checkpoint

SAVED_STEP, LAST_STEP = 4, 8


def command(*arguments, ranks=0, cwd):
    """Run `sharded-tbe` on the CPU in a process of its own, or with `ranks` under torchrun."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={ranks}"] if ranks else []
    line = [sys.executable, *launcher, "-m", "sharded_tbe", *arguments]
    done = subprocess.run(line, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def checkpoint_of(output_dir, step):
    return output_dir / "checkpoints" / f"step-{step:08d}"


def weights_in(path):
    reader = checkpoint.Reader(path)
    return {f"table {name}": reader.rows(name) for name in reader.tables} | reader.dense()


def answers(lookup):
    """What a lookup gives for every row of every table, and its dense model."""
    ids = {name: torch.arange(24) for name in lookup.features}
    return {"pooled": lookup(*lookup.merge(ids)).cpu()} | lookup.dense_state


def train_module(tbe, steps):
    """Train on batches that depend on the step alone. Returns the last output, and the state."""
    for step in steps:
        ids = (torch.arange(12) * 7 + step) % 20
        output = tbe(ids, torch.arange(0, 13, 2))
        output.square().sum().backward()
    return {"output": output.detach()} | {k: v.clone() for k, v in tbe.state_dict().items()}

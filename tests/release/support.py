"""What is done to a release's files: once by that release, and again by the tests."""

import hashlib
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


def write_checksums(out):
    files = sorted(path for path in out.rglob("*") if path.is_file())
    sums = [f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.relative_to(out)}\n" for f in files]
    (out / "SHA256SUMS").write_text("".join(sums))


def altered_files(folder):
    lines = (folder / "SHA256SUMS").read_text().splitlines()
    recorded = {name: digest for digest, name in map(str.split, lines)}
    found = {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file() and path.name != "SHA256SUMS"
    }
    return sorted({name for name, _ in recorded.items() ^ found.items()})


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

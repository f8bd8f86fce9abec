"""Run many cases in one `torchrun` launch, and report each of them.

A case that kills or hangs its ranks fails alone: the rest go on in a new launch.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAUNCH_SECONDS = 900  # a backstop; the ranks have a limit for each case


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    # torchrun picks the port as it binds it. One that we chose first could be taken meanwhile.
    command += ["--standalone", "--local-addr=127.0.0.1", *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    environment["PYTHONHASHSEED"] = "0"  # TorchRec's reshard tags its messages by `hash`
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=LAUNCH_SECONDS)
        finally:
            process.terminate()  # torchrun passes this on to its ranks
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def run_cases(backend, ranks, names, folder):
    """Each case's name, and its errors: empty if it passed on every rank."""
    results, remaining = {}, list(names)
    while remaining:
        run = torchrun(ranks, "-m", "tests.distributed.worker", backend, folder, *remaining)
        reports = {}
        for file in sorted(folder.glob("rank*.jsonl")):
            for line in file.read_text().splitlines():
                name, error = json.loads(line)
                reports.setdefault(name, []).append(error and f"{file.stem}: {error}")
            file.unlink()
        while remaining and len(reports.get(remaining[0], ())) == ranks:
            name = remaining.pop(0)
            results[name] = "".join(reports[name])
            if run.returncode and results[name] and not (remaining and remaining[0] in reports):
                break
        else:
            # The ranks died or hung in this case; or before any, and would do so again.
            for name in remaining[:1] if "ranks are ready" in run.stdout else remaining[:]:
                results[name] = "".join(reports.get(name, ())) or f"died: {run.stderr[-6000:]}"
                remaining.remove(name)
    return results

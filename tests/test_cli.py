import json
import logging

import pytest

from sharded_tbe import __version__
from sharded_tbe.cli import main

ROW = "\t".join(["1", *["5"] * 13, *["68fd1e64"] * 26]) + "\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder; gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("sharded_tbe")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(list(arguments))
        return caught.value.code, *capsys.readouterr()

    yield run
    logger.setLevel(logging.NOTSET)


@pytest.mark.slow
def test_quick_start(run, tmp_path, device):
    status, output, _ = run("train", "configs/quickstart.yaml", f"device={device}")
    assert status == 0
    assert all(placement in output for placement in ("hbm", "uvm", "cached"))
    results = json.loads((tmp_path / "runs/quickstart/metrics.json").read_text())
    assert results["auc"] > 0.8 and results["logloss"] < 0.5 and results["device"] == device


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["configs/quickstart.yaml", "optimiser.dense.lr=1"], ["optimiser", "'optimizer'"]),
        (["configs/[red]nope.yaml"], ["no config file configs/[red]nope.yaml"]),
        (["configs/criteo.yaml"], ["data.path"]),
        (["configs/criteo.yaml", "data.path=nope.tsv"], ["nope.tsv"]),
        (["configs/criteo.yaml", "data.path=short.tsv"], ["short.tsv", "line 4", "39", "40"]),
        (["configs/quickstart.yaml", "planner.hbm=1MiB"], ["fit", "MiB"]),
        (["configs/quickstart.yaml", "tables.user.rows=1000000000000"], ["fit"]),
        (["configs/quickstart.yaml", "output_dir=short.tsv"], ["cannot write short.tsv"]),
        (["configs/quickstart.yaml", "optimizer.dense.options.nope=1"], ["dense.options", "nope"]),
    ],
)
def test_a_mistake_is_one_message(run, tmp_path, arguments, words):
    (tmp_path / "short.tsv").write_text(ROW * 3 + ROW[2:] + ROW * 20)
    status, _, errors = run("train", *arguments)
    assert status == 1 and errors.count("error: ") == 1 and "Traceback" not in errors
    assert all(word in errors for word in words), errors


def test_the_local_engine_refuses_several_ranks(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, _, errors = run("train", "configs/quickstart.yaml", "engine=local")
    assert status == 1 and errors.startswith("error on rank 1: engine: local runs in one process")


@pytest.mark.parametrize("command", ["train", "plan", "export", "predict", "bench"])
def test_help(run, command):
    status, output, _ = run(command, "--help")
    assert status == 0 and f"sharded-tbe {command}" in output.partition("Examples:")[2]


def test_version(run):
    assert run("--version")[:2] == (0, f"sharded-tbe {__version__}\n")


def test_a_fault_in_a_users_model_keeps_its_traceback(run, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text("def build(dense_inputs, dims):\n    int('many')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="invalid literal") as caught:
        main(["train", "configs/quickstart.yaml", "model.type=faulty:build"])
    assert caught.traceback[-1].path.name == "faulty.py"

"""What a user gets from pip, checked offline. scripts/check-install does it with real downloads."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]

pytest.importorskip("hatchling")


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def build(source, folder):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--wheel-dir", folder
    run(*PIP, "wheel", *options, source, cwd=folder.parent)
    (wheel,) = folder.glob("*.whl")
    return wheel


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def link_requirements(requirements, site, extras=(), seen=None):
    """Give `site` the installed packages that `requirements` lead to, and no others."""
    seen = set() if seen is None else seen
    for requirement in map(Requirement, requirements or []):
        marker, key = requirement.marker, (requirement.name, *sorted(requirement.extras))
        if key in seen or (
            marker and not any(marker.evaluate({"extra": x}) for x in ("", *extras))
        ):
            continue
        seen.add(key)
        package = metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        link_requirements(package.requires, site, requirement.extras, seen)


def test_a_plain_install_runs_the_quick_start_anywhere_without_torchrec(tmp_path):
    source, home, elsewhere = tmp_path / "source", tmp_path / "venv", tmp_path / "elsewhere"
    for name in "sharded_tbe", "planners", "configs":
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    git = "git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for command in ["init"], ["add", "."], ["commit", "--message", "Test"]:
        run(*git, *command, cwd=source)
    wheel = build(source, tmp_path / "from-folder")
    assert contents(wheel) == contents(build(f"git+{source.as_uri()}", tmp_path / "from-git"))

    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (built,) = metadata.distributions(path=[str(wheel)])
    link_requirements(built.requires, site)
    run(*PIP, "--python", home / "bin/python", "install", "--no-index", wheel, cwd=tmp_path)
    assert not [*site.glob("torchrec*"), *site.glob("fbgemm*")]

    elsewhere.mkdir()
    train = home / "bin/sharded-tbe", "train", "configs/quickstart.yaml", "output_dir=run"
    printed = run(*train, cwd=elsewhere)
    assert all(placement in printed for placement in ("hbm", "uvm", "cached"))
    assert json.loads((elsewhere / "run/metrics.json").read_text())["auc"] > 0.7
    refusal = run(*train, "engine=torchrec", cwd=elsewhere, status=1)
    assert "pip install" in refusal
    assert "Traceback" not in refusal

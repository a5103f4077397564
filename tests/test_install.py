"""ipusim as users get it: installed outside the checkout, beside the dependencies that are here already."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("ipusim", "ops", "scheduler")

# Every Python that the command starts, Ray's actors included, notes each file that it runs.
WITNESS = """
import os, sys

log = os.open({log!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def note(event, arguments):
    if event == "exec" and (file := getattr(arguments[0], "co_filename", "")).startswith({folders!r}):
        os.write(log, f"{{os.getpid()}} {{file}}\\n".encode())

sys.addaudithook(note)
"""


def call(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def wheel(folder):
    """Built from a copy, since a build writes into its source. `build` goes through an sdist, as a release does."""
    source = folder / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ROOT.iterdir():
        if file.is_file() and not file.name.startswith("."):
            shutil.copy(file, source)
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", source, cwd=folder)
    return next((folder / "dist").glob("*.whl"))


def git_url(_folder):
    """Installs what is committed."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, pytest.param(git_url, marks=pytest.mark.thorough)])
def test_an_installed_copy_runs_on_both_backends(tmp_path, requirement):
    site, witness, elsewhere, log = (tmp_path / name for name in ("site", "witness", "elsewhere", "log"))
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement(tmp_path), cwd=tmp_path)
    assert sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info") == ["bin", "ipusim"]

    elsewhere.mkdir()
    witness.mkdir()
    folders = tuple(f"{folder}/" for folder in (site, *(ROOT / package for package in PACKAGES)))
    (witness / "sitecustomize.py").write_text(WITNESS.format(log=str(log), folders=folders))
    command = site / "bin" / "ipusim"
    options = {"cwd": elsewhere, "env": os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{witness}"}}
    options["env"]["PATH"] = str(elsewhere)  # It has no compiler.

    (metadata,) = site.glob("*.dist-info")
    assert call(command, "--version", **options).stdout.split() == metadata.stem.split("-")
    local, ray = (
        call(command, "run", "example:mlp", "--check", "--json", "--backend", backend, **options)
        for backend in ("local", "ray")
    )
    assert "Check passed" in local.stderr
    assert "Check passed" in ray.stderr
    assert local.stdout == ray.stdout

    ran = [line.split(" ", 1) for line in log.read_text().splitlines()]
    assert [file for _, file in ran if not Path(file).is_relative_to(site)] == []
    two_drivers_and_two_actors = 4
    assert len({pid for pid, file in ran if file.endswith("runtime/group.py")}) >= two_drivers_and_two_actors

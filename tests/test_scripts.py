"""The self-installing scripts, in a copy of the checkout and with stand-ins for venv and pip."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

STAND_IN = r"""#!/usr/bin/env bash
case $(basename "$0"):${1-} in
python:-c) exec "$REAL_PYTHON" "$@" ;;
python:-m)
    echo venv | tee -a "$LOG"
    mkdir -p "$3/bin"
    echo "$3" >"$3/bin/origin"
    for tool in python pip ipusim pytest; do cp "$0" "$3/bin/$tool"; done ;;
pip:--version) echo "pip 1.0 from $(<"${0%/*}/origin")/lib" ;;
pip:install)
    echo pip | tee -a "$LOG"
    exit "$PIP_STATUS" ;;
*) printf '%s\n' "$PWD" "$@" ;;
esac
"""


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "a checkout"
        shutil.copytree(Path(__file__).parents[1] / "scripts", self.root / "scripts")
        (self.root / "pyproject.toml").write_text("first")
        (folder / "python").write_text(STAND_IN)
        (folder / "python").chmod(0o755)

    def run(self, script, *arguments, **environment):
        defaults = {"PYTHON": f"{self.folder}/python", "REAL_PYTHON": sys.executable, "PIP_STATUS": "0", "LOG": "log"}
        command = [self.root / "scripts" / script, *arguments]
        env = os.environ | defaults | environment
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, check=False)

    def steps(self):
        return (self.folder / "log").read_text().split()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path.resolve())


def test_set_up_happens_once_and_keeps_the_callers_folder_and_output(checkout):
    first, second = checkout.run("ipusim", "run", "a b"), checkout.run("ipusim", "run", "a b")
    assert first.stdout == second.stdout == f"{checkout.folder}\nrun\na b\n"
    assert not second.stderr
    assert checkout.steps() == ["venv", "pip"]


def test_scripts_started_together_set_up_once(checkout):
    with ThreadPoolExecutor() as pool:
        assert [result.returncode for result in pool.map(checkout.run, ["ipusim"] * 3)] == [0] * 3
    assert checkout.steps() == ["venv", "pip"]


def test_a_changed_pyproject_is_installed_again(checkout):
    checkout.run("test")
    checkout.run("ipusim")
    (checkout.root / "pyproject.toml").write_text("second")
    checkout.run("ipusim")
    assert checkout.steps() == ["venv", "pip", "pip"]


def test_a_copy_that_was_installed_over_the_checkout_is_replaced(checkout):
    checkout.run("ipusim")
    (package := checkout.root / ".venv/lib/python3.11/site-packages/ipusim").mkdir(parents=True)
    (package / "__init__.py").touch()
    checkout.run("ipusim")
    assert checkout.steps() == ["venv", "pip", "pip"]


def test_an_unfinished_set_up_starts_again(checkout):
    failed = checkout.run("ipusim", PIP_STATUS="130")
    assert (failed.returncode, failed.stdout) == (130, "")
    assert checkout.run("ipusim").returncode == 0
    assert checkout.steps() == ["venv", "pip", "venv", "pip"]


def test_a_copied_checkout_gets_its_own_venv(checkout):
    checkout.run("ipusim")
    checkout.root = shutil.copytree(checkout.root, checkout.folder / "copy")
    checkout.run("ipusim")
    assert checkout.steps() == ["venv", "pip", "venv", "pip"]


def test_an_unusable_python_is_refused(checkout):
    result = checkout.run("ipusim", PYTHON="false")
    assert result.returncode == 2
    assert "Python 3.11 or newer" in result.stderr


def test_all_tests_run_unless_some_are_named(checkout):
    (checkout.folder / "test_one.py").touch()
    tests = str(checkout.root / "tests")
    assert checkout.run("test", "-k", "word").stdout.splitlines()[-3:] == [tests, "-k", "word"]
    assert tests not in checkout.run("test", "test_one.py::test_it").stdout

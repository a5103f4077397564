import re
from pathlib import Path

import pytest
import typer

from ipusim.cli.app import app
from ipusim.examples import EXAMPLES
from ipusim.targets import BUILT_IN


def test_every_target_and_example_is_listed(cli):
    assert [line.split()[0] for line in cli("targets").out.splitlines()[1:]] == list(BUILT_IN)
    assert re.findall(r"^example:(\S+)", cli("examples").out, re.MULTILINE) == list(EXAMPLES)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_printed_target_is_the_same_machine(cli, name):
    Path("mine.toml").write_text(cli(f"targets {name}").out)
    assert cli("estimate example:mlp --json --target mine.toml") == cli(f"estimate example:mlp --json --target {name}")


def test_an_unknown_target_or_command_exits_2(cli):
    assert cli("targets gc3").status == cli("walk").status == 2


def test_version_and_a_bare_command_answer(cli):
    assert cli("--version").out.startswith("ipusim ")
    assert "estimate" in cli("").out


def test_the_manual_names_every_command_and_option():
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    for name, command in typer.main.get_command(app).commands.items():
        assert f"ipusim {name}" in manual
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [flag for flag in flags if not re.search(rf"`{flag}\b", manual)] == []


@pytest.mark.parametrize(
    ("command", "shown"),
    [("train", ["--clip-norm", "--state"]), ("run", ["--state"]), ("estimate", ["--state"]), ("generate", [])],
)
def test_help_shows_only_the_flags_that_apply(cli, command, shown):
    text = cli(f"{command} --help").out
    assert [flag for flag in ("--clip-norm", "--state") if flag in text] == shown
    assert re.search(r"--spread +(<bool> +)?Map", text)  # A switch takes no value.


def test_a_flag_that_does_not_apply_says_what_it_is_for(cli):
    assert "clip_norm is for training" in cli("run example:mlp --clip-norm 1").err

"""The manual's examples run, its links lead somewhere, and its table of operators is the registry's."""

import re
import shlex
import subprocess
import sys

import pytest

import ipusim
from ipusim.cli import main
from support.manual import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def programs(page):
    """Those that need PyTorch are run by frontend/test_pytorch.py."""
    return [code for code in blocks(page, "python") if page.name != "pytorch.md" and "import torch" not in code]


@pytest.mark.parametrize("page", [page for page in PAGES if programs(page)], ids=lambda page: page.name)
def test_programs_run(page, capsys, tmp_path, monkeypatch):
    """A page's programs go on from each other."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in programs(page):
        exec(code, names)
    if "build" in names:
        print(ipusim.estimate(names["build"]))
    assert capsys.readouterr().out or any(tmp_path.iterdir())


def test_the_tutorials_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [
        shlex.split(line) for block in blocks(ROOT / "docs" / "tutorial.md", "sh") for line in block.splitlines()
    ]
    assert [main(arguments) for _, *arguments in commands] == [0] * 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_table_of_operators_is_current():
    # In a process of its own, since other tests register operators.
    table = subprocess.check_output([sys.executable, "-m", "ipusim", "ops", "--markdown"], text=True, cwd=ROOT)
    assert "Conv, " in table
    assert table in (ROOT / "docs" / "operators.md").read_text()

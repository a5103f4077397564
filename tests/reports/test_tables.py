import csv
import dataclasses

import pytest

import ipusim
from ipusim.profiling.profile import Operator
from ipusim.reports.tables import save_table
from support.pipelines import two_chip_profile


def read(path):
    """Cells without quotes come back as numbers."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def operators(profile, folder):
    ipusim.save_operators(profile, folder / "operators.csv")
    return read(folder / "operators.csv")


@pytest.mark.parametrize("make", [two_chip_profile, lambda: ipusim.estimate("example:mlp", tiles=64)])
def test_the_columns_add_up_to_the_summary(tmp_path, make):
    profile = make()
    rows, summary = operators(profile, tmp_path), profile.summary()
    keys = "name", "type", "cycles", "own_cycles", "node", "pass"
    assert [[row[key] for key in keys] for row in rows] == [[op[key] or "" for key in keys] for op in summary["ops"]]
    for phase in ("compute", "exchange", "sync"):
        assert sum(row[f"{phase}_cycles"] for row in rows) == summary["cycles"][phase]
    for key in ("flops", "exchange_bytes"):
        assert sum(row[key] for row in rows) == summary[key]
    assert sum(row["seconds"] for row in rows) == pytest.approx(summary["seconds"])
    assert sum(row["share"] for row in rows) == pytest.approx(1)


def test_a_row_says_where_and_how_its_operator_runs(tmp_path):
    rows = operators(two_chip_profile(3), tmp_path)
    found = [(row["flops"], row["supersteps"], row["chips"], row["split"]) for row in rows]
    assert found == [(15_000, 6, "0 1", "rows 2"), (180, 3, "1", ""), (60, 3, "1", "")]


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\tx", "\rx", "\n=x", "  =1+1", "\uff1d1+1"])
def test_a_formula_stays_text(tmp_path, name):
    profile = dataclasses.replace(two_chip_profile(), operators=(Operator(name, name),) * 3)
    assert {row[key] for row in operators(profile, tmp_path) for key in ("name", "type")} == {f"'{name}"}
    save_table([name], [[-1.5]], tmp_path / "table.csv")
    assert read(tmp_path / "table.csv") == [{f"'{name}": -1.5}]


def test_other_text_is_kept_and_marked_as_utf8(tmp_path):
    names = ["décodé/層", 'a,"b"\nc', "x=1"]
    profile = dataclasses.replace(two_chip_profile(), operators=tuple(Operator(name, "Add") for name in names))
    assert [row["name"] for row in operators(profile, tmp_path)] == names
    assert (tmp_path / "operators.csv").read_bytes().startswith(b"\xef\xbb\xbf")

import pytest

from ipusim import Error
from ipusim.sweeps.ranges import parse_values


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2.5,1e9,auto,True,false", [1, 2.5, 1e9, "auto", True, False]),
        ("inf,nan,clip,a:b.toml,2.toml", ["inf", "nan", "clip", "a:b.toml", "2.toml"]),
        ("1:4", [1, 2, 3, 4]),
        ("0:10:4,99", [0, 4, 8, 99]),
        ("3:1:-1", [3, 2, 1]),
        ("5:5", [5]),
        ("0.1:0.3:0.1", [0.1, 0.2, 0.3]),
        ("0:1:0.5", [0.0, 0.5, 1.0]),
        ("1:100:x4", [1, 4, 16, 64]),
        ("64:16:x0.5", [64, 32, 16]),
        ("1:5:x1.3", [1, 2, 3, 4, 5]),
        ("1.0:0.25:x0.5", [1.0, 0.5, 0.25]),
        ("1e9:2e9:5e8", [1e9, 1.5e9, 2e9]),
    ],
)
def test_lists_and_ranges(text, values):
    assert [(type(value), value) for value in parse_values(text)] == [(type(value), value) for value in values]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,,2", "empty"),
        ("1..8", "not a range"),
        ("1:8:*2", "not a range"),
        ("1:1e999", "not a range"),
        ("8:1", "never gets"),
        ("1:8:0", "never gets"),
        ("1:8:x1", "never gets"),
        ("0:8:x2", "more than 0"),
        ("1:1000000000000", "limit of 10,000"),
        ("1e90:2e90:1e-90", "limit of 10,000"),
        ("1:9000,1:9000", "limit of 10,000"),
    ],
)
def test_a_bad_range_is_refused(text, cause):
    with pytest.raises(Error, match=cause):
        parse_values(text)

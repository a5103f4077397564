import dataclasses
import io
import re

import numpy as np
import pytest
from rich.console import Console

import ipusim
from ipusim.profiling.listing import schedule_lines
from ipusim.profiling.profile import Chip, LiveTensor, Memory, Operator, Profile, Step, Suggestion
from ipusim.profiling.terminal import compared, summary
from ipusim.profiling.words import printable
from support.pipelines import two_chip_profile


def profile_of(operators=(("first", "Conv"), ("second", "Relu")), tiles=2, capacity_bytes=4096, trips=1):
    """Each operator is one step, costlier than the last, in which the last tile receives from the first."""
    first, last = np.eye(tiles, dtype=np.int64)[[0, -1]]
    steps = tuple(
        Step(
            "work",
            ((row, 1.0),),
            trips,
            100,
            300 * last,
            (600 + 2000 * row) * last,
            40 * last,
            40 * first,
            2048 * last,
            1000,
        )
        for row in range(len(operators))
    )
    held = (LiveTensor(operators[0][0], "resident", 1024), *[LiveTensor("scratch", "temporary", 128)] * 8)
    memory = Memory(capacity_bytes, 2048 * last, 1024 * last, 0 * last, tiles - 1, 0, held)
    return Profile(Chip("chip", tiles, 1, 1e9), tuple(Operator(*each) for each in operators), steps, memory, 77)


def shown(profile):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(summary(profile))
    return console.file.getvalue()


def squeezed(lines):
    return [" ".join(line.split()) for line in lines]


def test_the_summary_gives_cycles_operators_and_memory():
    lines = squeezed(shown(dataclasses.replace(profile_of(), notes=("Mind the gap.",))).splitlines())
    expected = [
        "Target: chip, 2 tiles at 1 GHz",
        "Cycles: 4,000 in 2 supersteps, or 4 us on the chip at 500 MFLOP/s",
        "compute tiles work on their own data 3,200 80%",
        "exchange tiles receive 80 B from each other 600 15%",
        "host inputs and outputs; not in the total 77",
        "second (Relu) 3,000 75% 87% 10% 3%",
        "first (Conv) 1,000 25% 60% 30% 10%",
        "Memory: fits",
        "Fullest tile tile 1 needs 2.0 KiB, 50% of its 4.0 KiB",
        "When in step 0 (Conv first)",
        "first stays on the tile 1.0 KiB",
        "4 others 512 B",
        "Mind the gap.",
    ]
    assert [line for line in lines if line in expected] == expected
    assert "are estimates" in lines[-1]


def test_a_tile_that_is_barely_over_says_by_how_much():
    text = shown(profile_of(capacity_bytes=2047))
    assert "DOES NOT FIT: 1 of 2 tiles" in text
    assert "1 B too much" in text


@pytest.mark.parametrize("heading", ["Costliest operators", "Operator type"])
def test_a_table_that_is_cut_short_still_adds_up(heading):
    profile = profile_of([(f"node{number}", f"Type{number % 12}") for number in range(30)])
    rows = shown(profile).partition(heading)[2].partition("\n\n")[0]
    cycles = [int(figure.replace(",", "")) for figure in re.findall(r"\d[\d,]*,\d{3}", rows)]
    assert len(cycles) == 9
    assert sum(cycles) == profile.cycles.total


def test_long_names_fold_and_leave_the_figures_whole():
    text = shown(profile_of([("/encoder/layer" * 500, "Conv")], trips=10**9))
    assert max(map(len, text.splitlines())) <= 80
    assert len(text.splitlines()) < len(shown(profile_of([("short", "Conv")])).splitlines()) + 15
    assert text.count("1,000,000,000,000") == 2


def test_a_profile_with_no_steps_is_shown():
    profile = profile_of()
    memory = dataclasses.replace(profile.memory, fullest_step=None, fullest_tensors=())
    assert "Cycles: 0 in 0 supersteps" in shown(dataclasses.replace(profile, operators=(), steps=(), memory=memory))


@pytest.mark.parametrize("name", ["[red]", "[/x]", ":smile:", "=1+1", "a\x1b[2J\n\u202e"])
def test_names_stay_text(name):
    profile = profile_of([(name, "Conv")])
    for text, times in ((shown(profile), 3), ("\n".join(schedule_lines(profile)), 1)):
        assert text.count(printable(name)) == times
        assert text.replace("\n", "").isprintable()


def test_only_what_cannot_be_printed_is_escaped():
    assert printable("é 芯\\\x1b\n") == "é 芯\\" + r"\x1b\n"


def test_the_schedule_lists_each_of_a_few_tiles():
    lines = squeezed(schedule_lines(profile_of()))
    at = lines.index("Step 0, work: 100 sync + 300 exchange + 600 compute cycles")
    assert lines[at + 2 : at + 4] == ["0 - 40 - - -", "1 2,048 - 40 300 600"]


def test_the_schedule_has_a_line_a_step_for_many_tiles():
    lines = list(schedule_lines(profile_of(tiles=100, trips=3)))
    assert "0 work 1 2,048 40 40 3,000" in squeezed(lines)
    assert sum("runs 3 times" in line for line in lines) == 2
    assert len(lines) < 15
    assert max(map(len, lines)) <= 80


def test_the_summary_ends_with_where_to_look():
    text = " ".join(shown(profile_of(tiles=4)).split())
    assert "1. Most tiles are idle during 2 operators (up to 2,400 cycles, 60%). They have steps" in text
    assert "2. Tiles stop to synchronise 2 times (up to 200 cycles, 5%)." in text


def test_a_type_and_a_dimension_stay_text_in_a_finding_and_a_suggestion():
    name, chip = "[red]\x1b[2J", Chip("chip", 2, 1, 1e9, peak_flops_per_second=1e12)
    suggestion = Suggestion("{}", f"--dim '{name}=N'", 500, 3, 500, 100, 1, 2.0)
    text = shown(dataclasses.replace(profile_of([("a", name)]), chip=chip, suggestions=(suggestion,)))
    assert f"{printable(name)} computes for long" in text
    assert f"'{printable(name)}=N'" in text
    assert "\x1b" not in text


def test_a_pipeline_shows_its_latency_bubbles_chips_and_links():
    profile = dataclasses.replace(two_chip_profile(), samples=6)
    lines = squeezed(shown(profile).splitlines())
    expected = [
        "Target: 2 × chip, each with 2 tiles at 1 GHz",
        "Latency: 1.6 us for each of 3 micro-batches",
        "Throughput: 1,500,000 samples/s",
        "Bubbles: chips wait for each other 32% of the time",
        "0 product 1 90% 0 B 30 B",
        "1 bias 2 45% 0 B 70 B",
        "chip 0 to chip 1 48 B 600",
        "Fullest tile tile 0 of chip 1 needs 70 B, 70% of its 100 B",
    ]
    assert [line for line in lines if line in expected] == expected


def test_the_schedule_says_which_chip_runs_a_step():
    lines = squeezed(schedule_lines(two_chip_profile()))
    expected = [
        "Schedule: 3 steps on 2 chips of 2 tiles",
        "product (MatMul), on chip 0",
        "product (MatMul), from chip 0 to chip 1",
        "16 bytes cross the links between chips",
        "1:0 5 - 8 150 -",
        "relu (Relu), on chip 1",
    ]
    assert [line for line in lines if line in expected] == expected


@pytest.mark.parametrize("name", ["</script><img src=x onerror=alert(1)>", "[red]", "=1+1", "a\x1b[2J"])
def test_names_stay_text_in_a_comparison(name):
    console = Console(file=io.StringIO(), width=100, color_system=None)
    console.print(compared(profile_of(), dataclasses.replace(profile_of([(name, "Conv")]), model=name)))
    assert console.file.getvalue().count(printable(name)) == 2


@pytest.mark.parametrize(("rate", "limit"), [(1e6, "host"), (1e12, "IPU")])
def test_the_throughput_is_also_given_with_the_host_and_the_limit_is_named(rate, limit, capsys):
    target = ipusim.load_target(tiles=8, overrides={"host.bytes_per_second": rate, "host.latency_seconds": 0})
    profile = ipusim.estimate("example:mlp", dims={"batch": 4}, target=target)
    seconds = (profile.cycles.total + profile.host_cycles) / target.clock_hz
    assert profile.summary()["samples_per_second_with_host"] == pytest.approx(4 / seconds)
    Console(width=200).print(summary(profile))
    assert f"samples/s; the {limit} is the limit" in capsys.readouterr().out

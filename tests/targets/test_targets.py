import dataclasses
import os

import pytest

import ipusim
from ipusim.targets import BUILT_IN, target_toml


@pytest.mark.parametrize(
    ("name", "tiles", "half_teraflops", "float_teraflops"),
    [("gc2", 1216, 124.5, 31.1), ("gc200", 1472, 250, 62), ("bow", 1472, 350, 87), ("c600", 1472, 280, 70)],
)
def test_the_matrix_unit_gives_the_published_peaks(name, tiles, half_teraflops, float_teraflops):
    target = ipusim.load_target(name)
    assert target.tiles == tiles
    for mode, published in (
        (target.matrix.float16_half_partials, half_teraflops),
        (target.matrix.float32, float_teraflops),
    ):
        peak = 2 * mode.inputs * mode.outputs / mode.cycles_per_row * tiles * target.clock_hz
        assert peak == pytest.approx(published * 1e12, rel=0.012)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_printed_target_reads_back(tmp_path, name, encoding, newline):
    target = ipusim.load_target(name)
    (tmp_path / "chip.toml").write_text("# puce modifiée\n" + target_toml(target), encoding, newline=newline)
    assert dataclasses.asdict(ipusim.load_target(tmp_path / "chip.toml")) == dataclasses.asdict(target)


def test_a_file_needs_only_what_differs_from_its_base(tmp_path):
    (tmp_path / "wide.toml").write_text('base = "gc2"\n[exchange]\nreceive_bytes_per_cycle = 8')
    target = ipusim.load_target(tmp_path / "wide.toml")
    assert (target.name, target.tiles, target.exchange.receive_bytes_per_cycle) == ("wide", 1216, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tiles = 4", "must name the built-in target"),
        ('base = "bow"\ntiles = 2.5', "tiles must be a whole number from 1"),
        ('base = "bow"\nclock_hz = nan', "clock_hz must be a number"),
        ('base = "bow"\nclock_hz = "1 GHz"', "clock_hz must be a number"),
        ('base = "bow"\nsync_cycles = 1', "did you mean exchange.sync_cycles"),
        ('base = "bow"\nexchange.send_bytes_per_cycle = 0', "must be a number from 0.001"),
        ('format = 99\nbase = "bow"', "has format 99"),
        ('format = "1"\nbase = "bow"', "write format = 1"),
        ("tiles = = 4", "not valid TOML"),
        ("tiles =\xa04", r"tiles =\\xa04"),
        pytest.param("tiles = " + "9" * 5000, "not valid TOML", id="too many digits"),
    ],
)
def test_a_bad_target_is_named(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ipusim.Error, match=message):
        ipusim.load_target(tmp_path / "bad.toml")


def test_a_pipe_or_an_endless_file_is_refused_and_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "long").write_text("a" + ".a" * 100_000 + " = 1")
    for name, message in (("pipe", "is a pipe"), ("long", "not a target file")):
        with pytest.raises(ipusim.Error, match=message):
            ipusim.load_target(tmp_path / name)

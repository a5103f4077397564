"""Small models that ask for endless work or memory are refused before much of either is spent."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.frontend.onnx.lower import Lowering
from ipusim.frontend.tensor_files import read_arrays
from ipusim.layout import views
from ipusim.support import host_memory

X = {"x": np.zeros(1, np.float32)}


def parsed(body, inputs="float[1] x", functions=""):
    header = '<ir_version: 10, opset_import: ["" : 21, "f" : 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }} {functions}")


def functions(count, body):
    """F0 calls F1 and so on, as `body` says. The last is a Neg."""
    bodies = [*(body.replace("NEXT", f"f.F{number + 1}") for number in range(count)), "y = Neg(x)"]
    header = '<domain: "f", opset_import: ["" : 21, "f" : 1]>'
    return "\n".join(f"{header} F{number} (x) => (y) {{ {text} }}" for number, text in enumerate(bodies))


def loop(trips, step, *, stacks=False):
    """`step` computes `next` from `s`."""
    rows = ", rows" * stacks
    return f"""n = Constant<value_int = {trips}>()
        y {rows} = Loop(n, "", x) <body = b (i, c, s) => (c, next {", s" * stacks}) {{ {step} }}>"""


def nested(count, body):
    return parsed("y = f.F0(x)", functions=functions(count, body))


@pytest.fixture
def lowered(monkeypatch):
    """The nodes that were lowered: a measure of work that a busy machine does not change."""
    nodes, lower = [], Lowering.node
    monkeypatch.setattr(Lowering, "node", lambda *arguments: (nodes.append(arguments[1]), lower(*arguments)))
    return nodes


LSTM = """shape = Constant<value_ints = [4096, 1, 1]>() steps = Expand(s, shape)
    w = Constant<value = float[1, 4, 1] {1, 1, 1, 1}>() all, next = LSTM<hidden_size = 1>(steps, w, w)"""
SCAN = """n = Constant<value_ints = [5000, 1]>() rows = Expand(x, n)
    y = Scan(x, rows) <num_scan_inputs = 1, body = b (s, row) => (next) { next = NEXT(s) }>"""
DOUBLINGS = " ".join(f"x{'x' * (n + 1)} = Concat<axis = 0>(x{'x' * n}, x{'x' * n})" for n in range(15))
HUGE = "n = Constant<value_ints = [1099511627776]>() wide = Expand(x, n)"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nested(35, "t = NEXT(x) y = NEXT(t)"), "limit of 1,000,000 nodes"),
        (nested(41, "y = NEXT(x)"), "more than 40 deep"),
        (nested(5000, "y = NEXT(x)"), "more than 40 deep"),
        (nested(1, "y = f.F0(x)"), "call itself"),
        (nested(2, loop(5000, "next = NEXT(s)", stacks=True)), "limit of 1,000,000 nodes"),
        (nested(19, loop(4, "next = NEXT(s)")), "limit of 1,000,000 nodes"),
        (nested(2, SCAN), "limit of 1,000,000 nodes"),
        (parsed(loop(100, LSTM, stacks=True)), "limit of 1,000,000 nodes"),
        (nested(2, loop(10_000, "next = NEXT(s)")), "multiply to 100,000,000"),
        (parsed(loop(4, "next = f.F0(s)"), functions=functions(1, loop(10**7, "next = NEXT(s)"))), "40,000,000"),
        (parsed(f"{HUGE} y = Concat<axis = 0>(wide, wide)"), "1,099,511,627,776 elements"),
        (parsed(f"{HUGE} parts = SplitToSequence(wide) y = SequenceLength(parts)"), "pieces is past the limit"),
        (parsed(f'y = Einsum<equation = "a{",a" * 99}">(x{", x" * 99})'), "100 operands"),
        (parsed(f"n = Constant<value_ints = {[1] * 70}>() y = Reshape(x, n)"), "limit of 24 axes"),
        (parsed(f"n = Constant<value_ints = [0, {2**62}]>() y = Pad(x, n)"), "past the limit"),
        (parsed(f'n = Constant<value_ints = [{2**39}]>() y = Resize(x, "", "", n)'), "of the host's memory"),
    ],
)
def test_what_is_past_a_limit_is_refused_at_once(model, message, lowered):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(model, tiles=2)
    assert len(lowered) < 200


def test_a_tensor_cannot_be_joined_to_itself_without_end(monkeypatch):
    monkeypatch.setattr("ipusim.layout.views.MAX_PARTS", 1000)
    with pytest.raises(ipusim.Error, match="1,024 pieces"):
        ipusim.estimate(parsed(f"{DOUBLINGS} y = Neg({'x' * 16})"))


def test_a_fault_deep_inside_loops_is_not_tried_in_every_way(lowered):
    model = nested(12, loop(1, "next = NEXT(s)"))
    model.functions[-1].node[0].op_type = "Not"
    with pytest.raises(ipusim.Error, match="cannot be float32"):
        ipusim.estimate(model, tiles=2)
    assert len(lowered) < 3000


def test_nested_loops_within_the_limits_run():
    model = nested(2, loop(7, "next = NEXT(s)", stacks=True))
    assert ipusim.Session(model, tiles=2).run({"x": np.float32([3])})["y"] == -3


def test_a_view_cannot_scatter_a_tensor_without_end(monkeypatch):
    monkeypatch.setattr("ipusim.layout.boxes.MAX_BOXES", 1000)
    graph = ipusim.Graph(tiles=7)
    x = graph.input("x", (1001, 1003))
    with pytest.raises(ipusim.Error, match="pieces on the tiles"):
        ipusim.ops.atan(x.transpose().reshape(x.shape).transpose().reshape(x.shape).transpose())


TERABYTE = "n = Constant<value_ints = [250000000000]>()"


@pytest.mark.parametrize(
    "body",
    [
        f"{TERABYTE} y = Expand(x, n)",
        f"{TERABYTE} wide = Expand(x, n) e = Exp(wide) y = ReduceSum(e)",
        f"{TERABYTE} w = ConstantOfShape(n) y = Add(x, w)",
        f"{TERABYTE} w = ConstantOfShape<value = int64[1] {{1}}>(n) shape = ReduceMax(w) y = Reshape(x, shape)",
    ],
    ids=["output", "temporary", "weight", "constant that decides a shape"],
)
def test_a_run_that_the_host_cannot_hold_is_refused(body):
    with pytest.raises(ipusim.Error, match=r"needs at least [1-3],000\.\d\d GB of the host's memory"):
        ipusim.Session(parsed(body), allow_oom=True, fuse=False).run(X)


@pytest.mark.parametrize(("element", "gigabytes"), [("float", "1,000"), ("int8", "2,250")])
def test_random_inputs_that_the_host_cannot_hold_are_refused(element, gigabytes):
    with pytest.raises(ipusim.Error, match=f"making random inputs needs at least {gigabytes}"):
        ipusim.Session(parsed("y = Neg(x)", f"{element}[250000000000] x")).random_inputs()


def test_an_archive_that_unpacks_to_more_than_the_host_has_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "x.npz", x=np.zeros(10**6))
    monkeypatch.setattr(host_memory, "_machine_limits", lambda: {"this machine has": 10**6})
    with pytest.raises(ipusim.Error, match=r"unpacking .*x\.npz needs at least 0\.01 GB"):
        read_arrays(tmp_path / "x.npz")


def test_a_slice_of_a_long_concatenation_plans_only_the_parts_near_it(monkeypatch):
    graph, pulled, pull = ipusim.Graph(tiles=2), [], views._pull
    rows = [graph.input(f"x{number}", (1, 3)) for number in range(100)]
    monkeypatch.setattr(views, "_pull", lambda *arguments: pulled.append(1) or pull(*arguments))
    kept = ipusim.ops.concatenate(rows)[50:53:2].view.variables
    assert [variable.name for variable in kept] == ["x50", "x52"]
    assert len(pulled) == 3


def test_ulimit_bounds_a_run_on_a_target_that_it_fits(tmp_path):
    onnx.save(parsed("n = Constant<value_ints = [800000000]>() w = ConstantOfShape(n) y = Add(x, w)"), tmp_path / "m")
    command = f'ulimit -v 2000000; exec "$0" -m ipusim run "$1" --set tile_memory_bytes={2**40}'
    result = subprocess.run(
        ["bash", "-c", command, sys.executable, tmp_path / "m"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 2
    assert "but ulimit -v allows 2.05 GB" in result.stderr


WITHOUT_UNIX = """
import os, psutil, sys
psutil.LINUX = False
del os.sysconf
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "termios"]))
from ipusim.cli import main
assert [main([command, "example:logsumexp", "--tiles", "2"]) for command in ("estimate", "run")] == [0, 0]
sys.platform = "win32"
assert main(["run", "example:logsumexp", "--tiles", "2", "--backend", "ray"]) == 2
"""


def test_the_local_backend_needs_none_of_unixs_own_modules_and_ray_is_refused_on_windows():
    result = subprocess.run([sys.executable, "-c", WITHOUT_UNIX], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "cannot start or join a Ray on Windows" in result.stderr


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "memory.max": "9000"}),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_tightest_cgroup_around_the_process_counts(tmp_path, monkeypatch, line, files):
    for name, text in {"own": f"1:cpu:/\n{line}", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_machine_limits", host_memory._machine_limits.__wrapped__)
    host_memory.require_host_memory(5000, "it")
    with pytest.raises(ipusim.Error, match="cgroup allows"):
        host_memory.require_host_memory(5001, "it")


def counting(graph):
    x = graph.variable(1, "int32", initial=0)
    graph.output("x", x)
    with graph.record() as body:
        ipusim.ops.map(lambda x: x + 1, x, out=x)
    return body


def test_nested_repeats_of_a_tile_graph_count_together():
    graph = ipusim.Graph(tiles=1)
    graph.add(ipusim.Repeat(10_000, ipusim.Repeat(10_000, counting(graph))))
    with pytest.raises(ipusim.Error, match="multiply to 100,000,000"):
        ipusim.estimate(graph)


def test_nested_loops_that_depend_on_data_count_together_as_they_run(monkeypatch):
    monkeypatch.setattr("ipusim.scheduler.loop.MAX_TRIPS", 100)
    graph = ipusim.Graph(tiles=1)
    graph.add(ipusim.RepeatWhile(graph.constant(True), ipusim.Repeat(30, counting(graph))))
    with pytest.raises(ipusim.Error, match="limit of 100 trips"):
        ipusim.Session(graph).run()


def test_a_profile_that_the_host_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(host_memory, "_machine_limits", lambda: {"this machine has": 10**6})
    with pytest.raises(ipusim.Error, match=r"a profile of 1 step.* on 65,536 tiles needs"):
        ipusim.estimate(parsed("y = Neg(x)"), target=ipusim.load_target(overrides={"tiles": 65_536}))

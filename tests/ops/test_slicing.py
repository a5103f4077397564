"""Slices of a fixed length whose start is known only at run time."""

import numpy as np
import pytest

import ipusim
from support.chips import check_rules, text_model
from support.models import onnxruntime_outputs
from support.nodes import assert_gradients_match_differences, assert_matches_onnxruntime
from support.running import assert_same_bits

X = np.random.default_rng(0).standard_normal((4, 10, 6), np.float32)
CONSTANTS = {
    **{name: np.array([n]) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    "n": np.array(3),
    "both": np.array([1, 2]),
    "front": np.array([0, 1]),
    "sizes": np.array([2**63 - 1, 3]),
    "last": np.array([2**63 - 1]),
}
WINDOW = "s = Unsqueeze(pos, zero) q = Add(pos, n) e = Unsqueeze(q, zero) y = Slice(x, s, e, one)"
# Each stays inside its axes for the positions 0 to 2.
SPELLINGS = {
    "unsqueeze": WINDOW,
    "reshape": "s = Reshape(pos, one) e = Add(three, s) y = Slice(x, s, e, two)",
    "cast": "r = Reshape(pos, one) q = Add(r, three) s = Cast<to = 6>(r) e = Cast<to = 6>(q) a = Cast<to = 6>(one) "
    "y = Slice(x, s, e, a)",
    "concat": "r = Reshape(pos, one) q = Add(r, three) s = Concat<axis = 0>(one, r) e = Concat<axis = 0>(last, q) "
    "y = Slice(x, s, e)",
    "vector": "r = Reshape(pos, one) s = Concat<axis = 0>(zero, r) e = Add(s, sizes) y = Slice(x, s, e)",
    "two axes": "s = Mul(pos, both) e = Add(s, both) y = Slice(x, s, e, both)",
    "blocks": "s = Mul(pos, three) q = Add(pos, one) e = Mul(q, three) y = Slice(x, s, e, one)",
    "from the end": "e = Add(pos, four) s = Sub(e, two) y = Slice(x, s, e, one)",
    "steps": "s = Reshape(pos, one) e = Add(s, three) y = Slice(x, s, e, one, two)",
    "remainder": "s = Mod(pos, two) e = Add(s, three) y = Slice(x, s, e, one)",
    "twice": "s = Reshape(pos, one) e = Add(s, four) w = Slice(x, s, e, one) f = Add(s, two) y = Slice(w, s, f, one)",
}
DEPLOYMENTS = [{"tiles": 1}, {"tiles": 5, "spread": True}, {"tiles": 2, "ipus": 2, "micro_batches": 2, "replicas": 2}]


def model_of(body, x="float[batch, 10, 6]", outputs="float[] y"):
    constants = {name: value for name, value in CONSTANTS.items() if name in body}
    return text_model(f"g ({x} x, int64 pos) => ({outputs}) {{ {body} }}", **constants)


def at(position, x=X):
    return {"x": x, "pos": np.array(position)}


def programs_for(model, positions, **options):
    """Holds a run at each position against onnxruntime, and counts the programs that ran."""
    session, programs = ipusim.Session(model, **{"tiles": 3, "spread": True, **options}), []
    for feeds in map(at, positions):
        assert_same_bits(session.run(feeds), onnxruntime_outputs(model, feeds))
        programs.append(session._runner.compile(feeds))
    return len(set(map(id, programs)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_compilation_serves_every_position(spelling):
    assert programs_for(model_of(SPELLINGS[spelling]), range(3)) == 1


@pytest.mark.parametrize("tiles", [1, 2, 7, 64])
def test_a_window_is_onnxruntimes_on_any_tiles(tiles):
    assert programs_for(model_of(WINDOW), [*range(8), *range(-10, -3)], tiles=tiles) == 1
    assert_matches_onnxruntime(model_of(WINDOW), at(5), rtol=0, atol=0, tiles=tiles)


@pytest.mark.parametrize("spelling", ["unsqueeze", "steps", "twice", "cast"])
def test_a_fed_window_that_leaves_its_axis_is_clamped(spelling):
    programs_for(model_of(SPELLINGS[spelling]), [0, *range(-12, 12), 2**32 + 1, 2**31 - 2, 1])


def test_a_clamped_window_does_not_displace_the_program_for_the_others():
    assert programs_for(model_of(WINDOW), [8, 0, 9, 1, 2]) == 3


@pytest.mark.parametrize(
    "body",
    [
        "e = Reshape(pos, one) y = Slice(x, zero, e, one)",
        "s = Reshape(pos, one) e = Mul(s, two) y = Slice(x, s, e, one)",
        "s = Reshape(pos, one) q = Add(s, three) e = Min(q, four) y = Slice(x, s, e, one)",
        "s = Reshape(pos, one) e = Sub(s, two) m = Neg(one) y = Slice(x, s, e, one, m)",
    ],
)
def test_other_slices_are_compiled_for_each_value(body):
    assert programs_for(model_of(body), [1, 2, 3]) == 3


def test_a_bound_that_overflows_in_a_cast_is_read_as_it_overflows():
    body = "r = Reshape(pos, one) q = Add(r, three) a = Concat<axis = 0>(zero, r) b = Concat<axis = 0>(last, q) "
    assert programs_for(model_of(body + "s = Cast<to = 6>(a) e = Cast<to = 6>(b) y = Slice(x, s, e)"), [1, 2]) == 1


def test_a_window_may_decide_a_shape():
    body = "s = Reshape(pos, one) e = Add(s, one) a = Slice(front, s, e) y = ReduceMax(x, a)"
    assert programs_for(model_of(body), [0, 1]) == 2


def test_an_estimate_needs_no_position_and_does_not_stop_a_later_clamping():
    session = ipusim.Session(model_of(WINDOW), dims={"batch": 4}, tiles=3)
    estimate = session.estimate().summary()
    session.run(at(2))
    assert session.profile.summary() == estimate
    np.testing.assert_array_equal(session.run(at(9))["y"], X[:, 9:], strict=True)


def test_a_window_runs_in_parts_of_the_batch():
    programs_for(model_of(WINDOW), [0, 7, 9, -4], **DEPLOYMENTS[2])
    assert programs_for(model_of(WINDOW), [0, 7, -4], **DEPLOYMENTS[2]) == 1


@pytest.mark.parametrize(
    "rest",
    [
        "e = Add(s, two) y = Slice(x, s, e)",
        "e = Add(s, size) y = Slice(x, s, e)",
        "e = Add(s, size) w = Slice(x, s, e, one) y = ReduceSum(w, one)",
    ],
)
def test_a_window_that_follows_the_batch_is_refused_in_parts(rest):
    model = model_of(f"size = Shape<end = 1>(x) s = Reshape(pos, one) {rest}")
    with pytest.raises(ipusim.Error, match=r"would change the result|not for one of 2 parts"):
        ipusim.Session(model, tiles=2, micro_batches=2).run(at(1))


@pytest.mark.parametrize("options", DEPLOYMENTS, ids=str)
def test_a_start_may_be_state_and_in_parts_must_then_stay_inside(options):
    model = model_of(WINDOW, outputs="float[] y, int64 q")
    session = ipusim.Session(model, state={"q": "pos"}, **options)
    for position in (0, 3, 6):
        outputs = session.run({"x": X})
        np.testing.assert_array_equal(outputs["y"], onnxruntime_outputs(model, at(position))["y"], strict=True)
        if not position:
            check_rules(session, {"x": X}, outputs)
    for position, feeds in [(9, {"x": X}), *((position, at(position)) for position in (8, -1, -3, -11))]:
        if "replicas" in options:
            with pytest.raises(ipusim.Error, match=rf"its start is {position}, which is outside \[0, 7\]"):
                session.run(feeds)
        else:
            assert_same_bits(session.run(feeds), {"y": onnxruntime_outputs(model, at(position))["y"]})
    np.testing.assert_array_equal(session.run(at(-4))["y"], X[:, -4:-1])


def test_the_host_reads_the_start_of_a_window_of_which_only_the_shape_is_used():
    model = model_of(f"{WINDOW} z = Shape(y)", outputs="int64[3] z, int64 q")
    programs_for(model, [0, 9])
    session = ipusim.Session(model, state={"q": "pos"})
    assert [session.run({"x": X})["z"][1] for _ in range(5)] == [3, 3, 3, 1, 0]


def test_a_start_may_be_computed_from_data():
    model = model_of("s = ArgMax(x) e = Add(s, three) y = Slice(x, s, e)", x="float[2000]")
    session, x = ipusim.Session(model, tiles=4), np.cos(np.arange(2000, dtype=np.float32) / 700)
    for peak in (0, 777, 1997, 1998, 1999, 5):
        feeds = at(0, np.roll(x, peak))
        assert_same_bits(session.run(feeds), onnxruntime_outputs(model, feeds))
        ran = session.profile
        assert any(row.type == "HostRead" for row in ran.operators) == (peak > 1997)
        assert session.estimate(feeds).cycles == ran.cycles


def loop(trips, condition="", again="Identity(c)"):
    return model_of(
        f"m = Constant<value = int64 {{{trips}}}>() t = Constant<value = bool {{1}}>() z = ReduceMax(x, one) "
        f"y = Loop(m, {condition}, z) <body = b (int64 i, bool c, float[] old) => (bool d, float[] new) {{ "
        "s = Add(i, pos) r = Reshape(s, one) e = Add(r, three) w = Slice(x, r, e, one) k = ReduceMax(w, one) "
        f"new = Add(old, k) top = ReduceMax<keepdims = 0>(new) far = Constant<value = float {{9}}>() d = {again} }}>",
        x="float[batch, length, 6]",
    )


def test_a_loop_that_can_be_unrolled_may_clamp_its_last_windows():
    programs_for(loop(6), [0, 4])


def test_a_loop_that_ends_on_its_data_may_move_a_window():
    model, x = loop(50, "t", "Less(top, far)"), np.random.default_rng(0).random((4, 60, 6), np.float32)
    for feeds in (at(2, x), at(2, x[:, :11] / 100 + np.float32(0.9))):  # The last windows of the second are cut short.
        assert_same_bits(ipusim.Session(model, tiles=3).run(feeds), onnxruntime_outputs(model, feeds))


@pytest.mark.parametrize("spelling", ["unsqueeze", "two axes", "steps"])
def test_the_gradient_matches_differences(spelling):
    model = model_of(SPELLINGS[spelling], x="double[4, 10, 6]", outputs="double[] y")
    assert_gradients_match_differences(model, at(2, X.astype(np.float64)))


def test_a_window_costs_what_it_touches():
    def cycles(rows):
        return ipusim.estimate(model_of(WINDOW, x=f"float[1, {rows}, 64]"), tiles=64).cycles.total

    assert cycles(65_536) < 2 * cycles(256)

"""Programs that are cut where a shape depends on data."""

import numpy as np
import pytest

import ipusim
from support.models import onnxruntime_outputs
from support.nodes import one_node
from support.running import assert_same_bits
from support.sized import masked, parsed, rows, speech, weights

SMALL = {"tiles": 5, "spread": True}


def assert_right(outputs, model, feeds, tolerance=1e-5):
    for name, expected in onnxruntime_outputs(model, feeds).items():
        assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(outputs[name], expected, rtol=tolerance, atol=tolerance)


def cuts_of(profile):
    return [step for step in profile.steps if step.name == "host read"]


@pytest.mark.parametrize("model", [masked(), speech()], ids=["masked", "speech"])
@pytest.mark.parametrize(
    "options",
    [{"tiles": 1}, SMALL, {}, {"ipus": 2, **SMALL}, {"tensor_parallel": 2, **SMALL}, {"ipus": "auto"}],
    ids=str,
)
def test_one_session_is_right_for_each_size_in_turn(model, options):
    session = ipusim.Session(model, **options)
    for feeds in (rows(0), rows(1), rows(2, 5), rows(0), {"x": np.zeros((3, 8), np.float32)}):
        assert_right(session.run(feeds), model, feeds)
        assert session.profile.exact


def test_a_run_does_not_depend_on_the_runs_before_it():
    session = ipusim.Session(speech(), **SMALL)
    for seed in (0, 1, 2, 0):
        fresh = ipusim.Session(speech(), **SMALL)
        assert_same_bits(session.run(rows(seed)), fresh.run(rows(seed)))
        assert session.profile.summary() == fresh.profile.summary()


def test_a_size_that_was_seen_is_not_compiled_again():
    phases = []
    session = ipusim.Session(masked(), progress=lambda phase, *_: phases.append(phase), **SMALL)
    assert len({len(session.run(rows(seed))["y"]) for seed in range(4)}) > 1
    assert "Lowering operators" in phases
    phases.clear()
    for seed in range(4):
        session.run({"x": rows(seed)["x"][::-1]})
    assert "Lowering operators" not in phases


def test_the_profile_shows_the_cut_with_a_round_trip_to_the_host():
    target = ipusim.load_target(overrides={"host.latency_seconds": 1e-3})
    session = ipusim.Session(masked(), target=target)
    count = len(session.run(rows(0))["y"])
    (cut,) = cuts_of(session.profile)
    assert cut.cycles.sync == pytest.approx(2e-3 * target.clock_hz, rel=1e-3)
    assert any(f"kept = {count}" in note and "padded" in note for note in session.profile.notes)


@pytest.mark.parametrize("model", [masked(), speech()], ids=["masked", "speech"])
def test_an_estimate_takes_the_size_from_the_inputs_and_is_not_exact(model):
    session = ipusim.Session(model, **SMALL)
    session.run(rows(0))
    estimate = ipusim.estimate(model, rows(0), **SMALL)
    assert (estimate.cycles, estimate.exact) == (session.profile.cycles, False)


def test_an_estimate_without_inputs_takes_the_stated_bound_or_the_most_there_can_be():
    def cycles(inputs=None, **bounds):
        return ipusim.estimate(masked(), inputs, dims={"n": 12}, bounds=bounds, **SMALL).cycles

    count = len(onnxruntime_outputs(masked(), rows(0))["y"])
    assert cycles(kept=count) == cycles(rows(0)) == cycles(rows(0), kept=1)
    assert cycles() == cycles(kept=12) == cycles(**{"k*": 99}) != cycles(kept=count)
    with pytest.raises(ipusim.Error, match="matches the bound 'kep'; the model has: kept"):
        cycles(kep=3)


def test_a_computed_length_needs_a_bound_and_the_error_says_which():
    with pytest.raises(ipusim.Error, match="--bound total=N"):
        ipusim.estimate(speech(), dims={"n": 12})
    frames = len(onnxruntime_outputs(speech(), rows(0))["y"])
    bounded = ipusim.estimate(speech(), dims={"n": 12}, bounds={"total": frames})
    assert (bounded.cycles, bounded.exact) == (ipusim.estimate(speech(), rows(0)).cycles, False)


def test_an_estimate_needs_only_the_inputs_that_a_size_follows_from():
    model = parsed("g (float[40] x, float[40] z) => (float[m] y) { mask = IsNaN(z)  y = Compress(x, mask) }")
    session, z = ipusim.Session(model), np.float32([np.nan] * 3 + [0] * 37)
    for feeds, count in (({}, 40), ({"z": z}, 3), ({"x": z}, 40), ({"z": z * np.nan}, 40)):
        assert any(f"y = {count}." in note for note in session.estimate(feeds).notes)


def test_a_bound_does_not_limit_a_run():
    session = ipusim.Session(speech(), dims={"n": 12}, bounds={"total": 2}, **SMALL)
    session.estimate()
    assert_right(session.run(rows(0)), speech(), rows(0))


def rounding_model(rest):
    """In float16, 2049 is 2048, so the tiles find another size than float32 does."""
    return parsed(
        f"""rounding (float[20] x) => (float[m] y) {{
            mask = Greater(x, limit)
            kept = Compress(x, mask)
            {rest}
        }}""",
        limit=np.float32(2048),
        pair=[2],
    )


EDGE = {"x": np.float32([2049, 4096, 8192, *[0] * 17])}


def test_the_size_is_the_one_that_the_tiles_compute():
    assert len(ipusim.Session(rounding_model("y = Neg(kept)"), **SMALL).run(EDGE)["y"]) == 3
    for rest in ("y = Neg(kept)", "two = Reshape(kept, pair)  y = Neg(two)"):  # The second suits only the tiles' size.
        session = ipusim.Session(rounding_model(rest), precision="float16", **SMALL)
        assert session.run(EDGE)["y"].tolist() == [-4096, -8192]
        ran = session.profile.cycles
        assert session.estimate(EDGE).cycles == ran
        assert session.numerics(EDGE).nodes


def test_a_size_that_the_rest_cannot_take_is_the_rests_error_and_the_session_goes_on():
    session = ipusim.Session(rounding_model("y = Reshape(kept, pair)"), **SMALL)
    for _ in range(2):
        with pytest.raises(ipusim.Error, match="Reshape node y"):
            session.run(EDGE)
        assert session.run({"x": EDGE["x"] - 1})["y"].tolist() == [4095, 8191]


def test_an_input_of_any_size_may_decide_a_shape():
    model = parsed(
        """longest (int64[5000] lengths) => (int64[m] y) {
            most = ReduceMax<keepdims=0>(lengths)
            y = Range(zero, most, one)
        }""",
        zero=0,
        one=1,
    )
    assert ipusim.Session(model).run({"lengths": np.arange(5000) % 7})["y"].tolist() == [*range(6)]
    model, feeds = one_node("Split", np.arange(1500.0), np.int64([1000, 500, *[0] * 1100]), outputs=1102)
    assert_right(ipusim.Session(model, **SMALL).run(feeds), model, feeds)


BRANCHES = """branches (float[n, 8] x) => (float[m, k] y) {
    sum = ReduceSum<keepdims=0>(x)
    is_positive = Greater(sum, nothing)
    y = If(is_positive) <
        then_branch = a () => (float[m, k] t) { r = Relu(x)  at = NonZero(r)  t = Cast<to=1>(at) },
        else_branch = b () => (float[m, k] e) { e = Neg(x) }>
}"""
SHRINKING = """shrinking (float[n, 8] x) => (float[m] y) {
    flat = Reshape(x, all)
    y = Loop("", yes, flat) <body = b (int64 i, bool c, float[a] v) => (bool goes_on, float[b] rest) {
        mean = ReduceMean<keepdims=0>(v)
        above = Greater(v, mean)
        rest = Compress(v, above)
        top = ReduceMax<keepdims=0>(rest)
        low = ReduceMin<keepdims=0>(rest)
        goes_on = Less(low, top)
    }>
}"""


@pytest.mark.parametrize("text", [BRANCHES, SHRINKING], ids=["If", "Loop"])
def test_control_flow_whose_shapes_vary_is_followed_by_the_host(text):
    model = parsed(text, nothing=np.float32(0), all=[-1], yes=True)
    session = ipusim.Session(model, **SMALL)
    for feeds in (rows(0), {"x": -rows(0)["x"]}, rows(1), rows(0)):
        assert_right(session.run(feeds), model, feeds)


def test_state_is_updated_once_by_a_run_that_meets_a_new_size():
    model = parsed(
        """counting (float[40] x, float[40] sum) => (float[40] new, int64[1, m] y) {
            new = Add(sum, x)
            y = NonZero(new)
        }"""
    )
    session, total = ipusim.Session(model, state={"new": "sum"}, **SMALL), np.zeros(40, np.float32)
    for seed in range(5):
        total += (x := np.random.default_rng(seed).integers(-1, 2, 40).astype(np.float32))
        assert session.run({"x": x})["y"][0].tolist() == np.flatnonzero(total).tolist()
        np.testing.assert_array_equal(session.state()["sum"], total)


def test_random_draws_go_on_from_size_to_size():
    model = parsed(
        """drawing (float[200] x) => (int64[1, m] y) {
            noise = RandomUniformLike(x)
            mask = Less(noise, x)
            y = NonZero(mask)
        }"""
    )
    plain = parsed("drawing (float[200] x) => (float[200] noise) { noise = RandomUniformLike(x) }")
    cut, whole, feeds = ipusim.Session(model, **SMALL), ipusim.Session(plain, **SMALL), {"x": np.full(200, 0.5, "f")}
    for _ in range(4):
        assert cut.run(feeds)["y"][0].tolist() == np.flatnonzero(whole.run(feeds)["noise"] < 0.5).tolist()


def test_gradients_flow_through_what_is_kept():
    x, w, v = rows(0)["x"], weights(8, 8), weights(8, 4)
    mask, bent = (x @ w)[:, 0] > 0, np.tanh(x @ w)
    outputs = ipusim.Session(masked(), gradients=["x"], **SMALL).run({"x": x})
    np.testing.assert_allclose(outputs["x.grad"], (mask[:, None] * (1 - bent**2) * v.sum(1)) @ w.T, atol=1e-5)


def test_gradients_reach_the_scores_of_the_boxes_that_suppression_keeps():
    model = parsed(
        """best (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (float[m] y) {
            kept = NonMaxSuppression(boxes, scores, most)
            y = GatherND(scores, kept)
        }""",
        most=[3],
    )
    feeds = {"boxes": np.float32([[[0, 0, 2, 2], [1, 1, 3, 3], [5, 5, 6, 6]]]), "scores": np.float32([[[1, 2, 3]]])}
    assert ipusim.Session(model, gradients=["scores"], **SMALL).run(feeds)["scores.grad"].tolist() == [[[0, 1, 1]]]


def test_a_users_lowering_may_read_a_size(register):
    @register("Head", domain="mine")
    def head(node, x, count):
        return x[: int(node.value(count))]

    model = parsed("g (float[40] x) => (float[m] y) { at = ArgMax<keepdims=0>(x)  y = mine.Head(x, at) }")
    model.opset_import.add(domain="mine", version=1)
    session = ipusim.Session(model, **SMALL)
    assert [len(session.run({"x": np.eye(40, dtype=np.float32)[at]})["y"]) for at in (3, 0, 7)] == [3, 0, 7]


@pytest.mark.parametrize("options", [SMALL, {"ipus": 2, **SMALL}, {"recompute": True, **SMALL}], ids=str)
def test_training_takes_one_step_whatever_the_sizes(options):
    session = ipusim.TrainingSession(
        masked(), ipusim.SGD(0.1, momentum=0.5), loss="mse", trainable=["w", "v"], **options
    )
    w, v, speeds = weights(8, 8).astype(float), weights(8, 4).astype(float), [0, 0]
    for seed in range(5):
        x = rows(seed)["x"]
        kept = x[(x @ w)[:, 0] > 0]
        bent, labels = np.tanh(kept @ w), np.ones((len(kept), 4), np.float32)
        slope = 2 * (bent @ v - labels) / labels.size
        slopes = kept.T @ (slope @ v.T * (1 - bent**2)), bent.T @ slope
        assert session.step({"x": x}, labels).loss == pytest.approx(np.mean((bent @ v - labels) ** 2), rel=1e-4)
        speeds = [0.5 * speed + each for speed, each in zip(speeds, slopes, strict=True)]
        w, v = w - 0.1 * speeds[0], v - 0.1 * speeds[1]
    np.testing.assert_allclose(session.weights()["w"], w, atol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_weight_whose_rows_are_all_masked_has_a_gradient_of_zero(accumulate):
    model = parsed(
        """g (float[n] x) => (float y) {
            mask = Greater(x, gate)  kept = Compress(x, mask)  scaled = Mul(kept, w)  y = ReduceSum<keepdims=0>(scaled)
        }""",
        gate=np.float32([0.5]),
        w=np.float32([1]),
    )
    optimizer, w, speed = ipusim.SGD(0.1, momentum=0.5, weight_decay=0.25), 1, 0
    session = ipusim.TrainingSession(
        model, optimizer, loss="output", trainable=["gate", "w"], accumulate=accumulate, tiles=2
    )
    for batches in np.float32([3, -1, -1, -1]).reshape(-1, accumulate):
        for x in batches:
            session.step({"x": np.full(2, x)})
        speed = 0.5 * speed + 2 * batches.clip(0).mean() + 0.25 * w
        w -= 0.1 * speed
        assert session.weights() == {"gate": 0.5, "w": pytest.approx(w)}


def test_running_statistics_before_a_cut_move_once_in_a_step():
    def trained(rest):
        model = parsed(
            f"""normed (float[n, 8] x) => (float y) {{
                h, new_mean, new_variance = BatchNormalization<training_mode=1>(x, scale, bias, mean, variance)
                {rest}
                y = ReduceSum<keepdims=0>(kept)
            }}""",
            **{name: np.ones(8, np.float32) for name in ("scale", "bias", "mean", "variance")},
            nothing=np.float32(0),
            all=[-1],
        )
        session = ipusim.TrainingSession(model, ipusim.SGD(0.01), loss="output", trainable=["scale", "bias"], **SMALL)
        for seed in range(4):
            session.step(rows(seed))
        return session.weights()

    cut = trained("flat = Reshape(h, all)  mask = Greater(flat, nothing)  kept = Compress(flat, mask)")
    for name, expected in trained("kept = Relu(h)").items():
        np.testing.assert_allclose(cut[name], expected, atol=1e-5)


@pytest.mark.parametrize("option", ["micro_batches", "replicas"])
def test_parts_of_a_batch_cannot_have_sizes_of_their_own(option):
    with pytest.raises(ipusim.Error, match="Compress node kept mixes the samples"):
        ipusim.Session(masked(), **{option: 2}).run(rows(0))


def test_a_sweep_takes_sizes_from_its_inputs():
    (row,) = ipusim.sweep(speech(), {"tiles": [5]}, inputs=rows(0))
    assert row["cycles"] == ipusim.estimate(speech(), rows(0), tiles=5).cycles.total


def test_a_size_that_does_not_fit_is_refused_with_remedies_and_a_smaller_one_runs():
    model = parsed(
        """growing (float[40] x) => (float y) {
            sum = ReduceSum(x)
            shape = Cast<to=7>(sum)
            wide = Expand(sum, shape)
            sums = CumSum(wide, zero)
            y = ReduceMax<keepdims=0>(sums)
        }""",
        zero=0,
    )
    session = ipusim.Session(model, tiles=2)
    with pytest.raises(ipusim.DoesNotFitError):
        session.run({"x": np.full(40, 1e4, np.float32)})
    assert session.run({"x": np.ones(40, np.float32)})["y"] == 1600
    with pytest.raises(ipusim.Error):
        session.run({"x": np.full(40, 1e15, np.float32)})
    assert session.run({"x": np.full(40, 2, np.float32)})["y"] == 6400

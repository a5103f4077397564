"""`tune` against exhaustive grids, and what it promises of its results."""

import json
from pathlib import Path

import pytest

import ipusim
from support.chips import residual_network, text_model
from support.sized import weights

SMALL = ipusim.load_target(tiles=8, overrides={"tile_memory_bytes": 60_000})
CHIPS = {"ipus": [1, 2, 4], "replicas": [1, 2, 4]}
DECODER = {
    "model_type": "llama",
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}


def network():
    return residual_network(6, 64)


def counted_tune(model, **keywords):
    """The results, and how many estimates they took."""
    tasks = set()
    found = ipusim.tune(model, progress=lambda task, *_: tasks.add(task), **keywords)
    return found, sum(task.startswith("Estimate ") for task in tasks)


def estimates_of(model, space, **keywords):
    """The rows of a sweep that have figures, of those on at most four chips."""
    others = {key: values for key, values in space.items() if key not in CHIPS}
    pairs = [{"ipus": [i], "replicas": [r]} for i in space["ipus"] for r in space["replicas"] if i * r <= 4]
    rows = (row for pair in pairs for row in ipusim.sweep(model, others | pair, **keywords))
    return [row for row in rows if row["cycles"] and row["total_ipus"] <= 4]


def assert_near_the_grids_best(model, space, **keywords):
    rows = estimates_of(model, space, **keywords)
    fitting = [row for row in rows if row["status"] == "fits"]
    latency = "seconds" if "optimizer" in keywords or "generate" in keywords else "latency_seconds"
    middle = sorted(row[latency] for row in fitting)[len(fitting) // 2]
    for goal, bound in (("throughput", None), ("throughput", middle), ("latency", None)):
        (best, *_), count = counted_tune(
            model, goal=goal, max_ipus=4, max_latency_seconds=bound, space=space, **keywords
        )
        allowed = [row for row in fitting if row[latency] <= (bound or 1e9)]
        if goal == "latency":
            assert best.latency_seconds <= 1.03 * min(row[latency] for row in allowed)
        else:
            assert best.throughput >= 0.97 * max(row["samples_per_second"] for row in allowed)
            assert best.latency_seconds <= (bound or 1e9)
        print(f"{goal}, bound {bound}: {count} of {len(rows)} estimates, {best.flags}")
        assert count <= len(rows) / 5


@pytest.mark.parametrize(
    "keywords",
    [{}, pytest.param({"optimizer": ipusim.Adam(), "loss": "mse"}, marks=pytest.mark.thorough)],
    ids=["inference", "training"],
)
def test_a_small_network_is_near_the_grids_best_with_a_fifth_of_its_estimates(keywords):
    space = {"batch": [4, 16, 64, 256, 1024, 4096], "micro_batches": [1, 4], **CHIPS}
    assert_near_the_grids_best(network(), space, target=SMALL, **keywords)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["bert", "resnet50", "training", "decoder"])
def test_real_models_are_near_the_grids_best_with_a_fifth_of_its_estimates(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DECODER))
    model, sizes, keywords = {
        "bert": ("example:bert", {"batch": [4, 16, 32, 64, 128]}, {}),
        "resnet50": ("example:resnet50", {"batch": [4, 16, 64, 256, 512]}, {}),
        "training": ("example:resnet50", {"batch": [4, 8, 16, 32, 64]}, {"optimizer": ipusim.Adam()}),
        "decoder": (tmp_path / "config.json", {"batch_size": [4, 16, 32, 64, 128]}, {"generate": {"context": 512}}),
    }[name]
    assert_near_the_grids_best(model, {**sizes, "micro_batches": [1, 4], **CHIPS}, **keywords)


def test_weights_that_come_and_go_do_not_keep_a_larger_batch_from_being_tried():
    target = ipusim.load_target(tiles=8, overrides={"tile_memory_bytes": 200_000})
    best, *_ = ipusim.tune("example:mlp", space={"batch": [4, 64]}, offload="weights", target=target)
    assert best.flags == "--dim batch=64"


def test_a_larger_batch_that_happens_to_be_quicker_meets_a_tight_bound():
    model, space = Path(__file__).parents[1] / "data/decoders/llama", {"batch_size": [1, 4], "replicas": [1, 2]}
    keywords = {"generate": {"context": 64}, "tiles": 4}
    quickest = min(row["seconds"] for row in ipusim.sweep(model, space, **keywords) if row["seconds"])
    best, *_ = ipusim.tune(model, space=space, max_latency_seconds=quickest, **keywords)
    assert best.latency_seconds == quickest


def test_float32_is_found_where_master_weights_make_float16_slower():
    space = {"batch": [16], "precision": ["float16", "float32"]}
    keywords = {"optimizer": ipusim.Adam(), "loss": "mse", "offload": ["optimizer"], "tiles": 32}
    half, full = ipusim.sweep("example:mlp", space, **keywords)
    assert full["seconds"] < half["seconds"] / 1.03
    assert ipusim.tune("example:mlp", space=space, **keywords)[0].options["precision"] == "float32"


def test_estimating_with_a_results_options_gives_its_summary():
    given = {"target": SMALL, "overrides": {"exchange.sync_cycles": 9}, "fuse": False}
    found = ipusim.tune(network(), max_ipus=2, **given)
    assert len(found) > 2
    assert found[0].throughput >= max(each.throughput for each in found) / 1.01
    for each in found:
        assert ipusim.estimate(network(), **each.options).summary() == each.summary
        assert (each.summary["memory"]["fits"], each.options["fuse"]) == (True, False)
        assert (each.throughput, each.total_ipus <= 2) == (pytest.approx(each.summary["samples_per_second"]), True)


@pytest.mark.thorough
def test_the_options_of_training_and_of_generation_are_their_sessions_keywords(tmp_path):
    best, *_ = ipusim.tune(network(), optimizer=ipusim.SGD(), loss="mse", target=SMALL, dims={"batch": 512}, max_ipus=2)
    assert ipusim.TrainingSession(network(), ipusim.SGD(), **best.options).estimate().summary() == best.summary
    assert best.options["dims"] == {"batch": 512}

    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 50}
    (path := tmp_path / "config.json").write_text(json.dumps(DECODER | sizes))
    space = {"batch_size": [1, 4, 16]}
    best, *_ = ipusim.tune(path, generate={"context": 32, "prompt_tokens": 9}, tiles=4, space=space)
    assert ipusim.GenerationSession(path, **best.options).estimate(9).summary() == best.summary
    assert best.throughput == pytest.approx(best.summary["tokens_per_second"])


def test_precision_varies_only_if_it_is_allowed():
    keywords = {"target": SMALL, "dims": {"batch": 64}}
    assert all("precision" not in each.options for each in ipusim.tune(network(), **keywords))
    assert ipusim.tune(network(), allow=["precision"], **keywords)[0].options["precision"] == "float16"
    assert (
        ipusim.tune(network(), allow="precision", precision="float32", **keywords)[0].options["precision"] == "float32"
    )


def test_within_a_hundredth_the_smaller_batch_wins():
    space = {"batch": [1 << power for power in range(6, 17)]}
    model = text_model("g (float[batch, 64] x) => (float[batch, 64] y) { y = Tanh(x) }")
    rows = [row for row in ipusim.sweep(model, space, tiles=64) if row["status"] == "fits"]
    near = [row["batch"] for row in rows if row["samples_per_second"] >= rows[-1]["samples_per_second"] / 1.01]
    assert len(near) > 1
    assert ipusim.tune(model, space=space, tiles=64)[0].options["dims"] == {"batch": near[0]}


def test_a_model_that_mixes_its_samples_is_tuned_without_parts():
    model = text_model(
        "g (float[batch, 64] x) => (float[batch, 64] y) { h = MatMul(x, w)  y = Softmax<axis=0>(h) }", w=weights(64, 64)
    )
    (best, *_), count = counted_tune(model, target=SMALL, max_ipus=2)
    assert (best.options["micro_batches"], best.options["replicas"]) == (1, 1)
    assert count < 25


def test_a_fixed_batch_and_a_tile_graph_are_tuned_too():
    model = text_model("g (float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    assert ipusim.tune(model, target=SMALL, max_ipus=3)[0].flags == "--replicas 3"

    def build(graph):
        graph.output("y", ipusim.ops.atan(graph.input("x", (400, 500))))

    best, *_ = ipusim.tune(build, tiles=2, allow=["precision"])
    assert ipusim.estimate(build, **best.options).summary() == best.summary


def test_when_nothing_will_do_it_says_what_came_nearest_and_why():
    keywords = {"target": SMALL, "max_ipus": 2}
    with pytest.raises(ipusim.DoesNotFitError, match=r"nearest is with .*--ipus 2.*: tile \d+ of chip \d needs"):
        ipusim.tune(residual_network(6, 256), offload=(), tensor_parallel=1, **keywords)
    quickest = ipusim.tune(network(), goal="latency", **keywords)[0]
    with pytest.raises(ipusim.Error, match=f"latency of at most 1 ns. The nearest has .* with {quickest.flags}$"):
        ipusim.tune(network(), max_latency_seconds=1e-9, **keywords)


def test_ctrl_c_gives_the_best_so_far():
    def interrupting(number):
        def progress(task, *_):
            if task.startswith(f"Estimate {number}"):
                raise KeyboardInterrupt

        return progress

    with pytest.warns(UserWarning, match="stopped after 1 estimates"):
        (only,) = ipusim.tune(network(), target=SMALL, progress=interrupting(2))
    assert only.summary["memory"]["fits"]
    with pytest.raises(KeyboardInterrupt):
        ipusim.tune(network(), target=SMALL, progress=interrupting(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"goal": "speed"}, "goal must be throughput, latency or energy"),
        ({"max_ipus": 0}, "max_ipus must be a whole number"),
        ({"max_latency_seconds": -1}, "max_latency_seconds must be a number above 0"),
        ({"allow": ["seed"]}, "allow takes precision"),
        ({"allow": ["optimizer_precision"]}, "is for training"),
        ({"space": {"batsh": [1]}}, "did you mean batch"),
        ({"space": {"batch": [0]}}, "in a space, batch must be a whole number"),
        ({"space": {"micro_batches": ["two"]}}, "micro_batches must be a whole number"),
        ({"space": {"ipus": [1, 2]}, "ipus": 2}, "ipus is given, and so stays fixed"),
        ({"space": {"clock_hz": [1e9]}, "overrides": {"clock_hz": 2e9}}, "clock_hz is given"),
        ({"space": {"pin.first": [0]}, "pins": {"first": 0}}, "first is given"),
        ({"space": {"batch": [3], "replicas": [2]}}, "nothing to try"),
        ({"ipus": 4, "max_ipus": 2}, "at most 2 chip"),
        ({"backend": "cloud"}, "backend"),
        ({"pins": {"nobody": 0}}, "nobody"),
    ],
)
def test_a_bad_argument_is_named(keywords, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.tune(network(), **keywords)


@pytest.mark.parametrize("goal", ["throughput", "energy"])
def test_a_far_larger_batch_is_tried_although_it_seems_not_to_fit(goal, tmp_path):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    sizes = {"context": 64, "prompt_tokens": 8}
    best, *_ = ipusim.tune(str(path), goal=goal, space={"batch_size": [1, 4, 16, 64]}, tiles=64, generate=sizes)
    assert best.options["batch_size"] == 64

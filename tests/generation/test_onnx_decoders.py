"""Generation with ONNX decoders. The oracle is onnxruntime, on one prompt at a time and with a growing cache."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ipusim

DATA = Path(__file__).parents[1] / "data" / "onnx_decoders"
PROMPTS, STEPS = ((5, 17, 3, 30, 9, 22, 11), (8,), (21, 4, 13), (6, 6)), 5
HEAD_SIZE = 16  # Where an export leaves it open.


@functools.cache
def _oracle(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def expected_logits(path, prompt, following):
    """After the prompt, and after each of the following tokens but the last."""
    session = _oracle(str(path))
    inputs, outputs = {each.name: each for each in session.get_inputs()}, [each.name for each in session.get_outputs()]
    feeds, seen, logits = {}, 0, []
    for name in (name for name in inputs if name.startswith("past")):
        (_, heads, _, size), dtype = inputs[name].shape, np.float16 if "16" in inputs[name].type else np.float32
        feeds[name] = np.zeros((1, heads, 0, size if isinstance(size, int) else HEAD_SIZE), dtype)
    for new in (prompt, *([token] for token in following[:-1])):
        feeds |= {"input_ids": np.array([new]), "position_ids": seen + np.arange(len(new))[None]}
        feeds |= {"attention_mask": np.ones((1, seen + len(new)), np.int64), "use_cache_branch": np.array([seen > 0])}
        found = dict(zip(outputs, session.run(outputs, {name: feeds[name] for name in inputs}), strict=True))
        feeds |= {name.replace("present", "past_key_values"): value for name, value in found.items()}
        seen += len(new)
        logits.append(found["logits"][0, -1])
    return np.stack(logits)


def assert_generates(path, prompts=PROMPTS[:3], tolerance=1e-4, **options):
    options = {"context": 16, "batch_size": len(prompts), "precision": "float32", "tiles": 8, **options}
    with ipusim.GenerationSession(path, **options) as session:
        results = session.generate(prompts, STEPS, ignore_eos=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.tokens) == min(STEPS, options["context"] + 1 - len(prompt))
        np.testing.assert_allclose(result.logits, expected_logits(path, prompt, result.tokens), atol=tolerance)


def changed(name, folder, change):
    model = onnx.load(DATA / f"{name}.onnx")
    change(model.graph)
    onnx.save(model, folder / "changed.onnx")
    return folder / "changed.onnx"


@pytest.mark.parametrize(
    "name",
    [
        "llama_optimum",
        "mistral_optimum",
        "gpt2_torch",
        "gpt2_merged",
        "llama_merged",
        "llama_genai_int4",
        "mistral_genai_int4",
    ],
)
def test_a_batch_of_unequal_prompts(name):
    assert_generates(DATA / f"{name}.onnx")


@pytest.mark.parametrize(("name", "chunks"), [("llama_optimum", 1), ("llama_merged", 7), ("llama_genai_float16", 7)])
def test_an_export_that_takes_one_token_beside_a_past_gets_its_prompt_token_by_token(name, chunks):
    with ipusim.GenerationSession(DATA / f"{name}.onnx", context=16, tiles=8) as session:
        assert session.estimate(prompt_tokens=7).chunks == chunks


@pytest.mark.parametrize("name", ["llama_torch_float16", "llama_genai_float16"])
def test_float16_exports(name):
    assert_generates(DATA / f"{name}.onnx", tolerance=0.05)


@pytest.mark.parametrize("name", ["llama_optimum", "gpt2_merged", "llama_genai_int4"])
def test_float32_exports_in_half_precision(name):
    assert_generates(DATA / f"{name}.onnx", tolerance=0.05, precision="float16")


@pytest.mark.parametrize("name", ["llama_optimum", "mistral_genai_int4"])
def test_chunks_that_overlap_and_a_row_that_idles_once_its_context_is_full(name):
    tokens = np.random.default_rng(0).integers(40, size=139).tolist()
    assert_generates(DATA / f"{name}.onnx", [tokens, tokens[:3], tokens[5:134]], context=140, tiles=16)


@pytest.mark.parametrize("name", ["llama_optimum", "llama_genai_int4"])
@pytest.mark.parametrize(
    "options",
    [{"ipus": 2, "micro_batches": 2}, {"replicas": 2}, {"tensor_parallel": 2}, {"offload": ["cache"]}],
    ids=str,
)
def test_several_chips_and_a_cache_off_the_chip(name, options):
    assert_generates(DATA / f"{name}.onnx", PROMPTS, **options)


def test_later_prompts_do_not_see_what_earlier_ones_left_in_the_cache():
    assert_generates(DATA / "llama_optimum.onnx", batch_size=1)


@pytest.mark.parametrize(
    ("name", "parameters", "weight_bytes", "cache_bytes"),
    [
        # Two tables of 40 rows, and in each layer four projections, an MLP and two norms. Then the final norm.
        ("llama_optimum", count := 2 * 40 * 16 + 2 * (16 * 48 + 3 * 16 * 16 + 32) + 16, 4 * count, 4 * 16 * 8 * 4),
        # The head is tied. Each block of 32 codes takes 16 bytes, and 4 for its scale.
        ("llama_genai_int4", (codes := 32 * (40 + 2 * 192)) + 160, codes // 32 * 20 + 4 * 160, 4 * 16 * 16 * 4),
    ],
)
def test_sizes_count_codes_and_scales_but_no_tables(name, parameters, weight_bytes, cache_bytes):
    with ipusim.GenerationSession(DATA / f"{name}.onnx", context=16, precision="float32", tiles=8) as session:
        found = session.estimate()
    assert (found.parameters, found.weight_bytes, found.cache_bytes) == (parameters, weight_bytes, cache_bytes)
    updates = [step for step in found.decode.steps if step.name == "update"]
    assert sum(len(step.shares) for step in updates) == 4  # Those of a layer's keys and values may be one step.


@pytest.mark.parametrize(
    ("inside", "named", "file", "table"),
    [
        ("", "", "genai_config.json", lambda end: {"model": {"eos_token_id": [end]}}),
        ("onnx", "", "config.json", lambda end: {"eos_token_id": end}),
        ("onnx", "onnx/model.onnx", "generation_config.json", lambda end: {"eos_token_id": end}),
    ],
)
def test_the_end_token_is_found_beside_the_model_or_its_folder(tmp_path, inside, named, file, table):
    (tmp_path / inside).mkdir(exist_ok=True)
    path = shutil.copy(DATA / "llama_genai_int4.onnx", tmp_path / inside / "model.onnx")
    (tmp_path / inside / "other.onnx").touch()
    end = int(expected_logits(path, PROMPTS[0], [0]).argmax())
    (tmp_path / file).write_text(json.dumps(table(end)))
    with ipusim.GenerationSession(tmp_path / named, context=16, precision="float32", tiles=4) as session:
        assert session.generate(PROMPTS[:1])[0].tokens == [end]


def refusal(path, **options):
    with pytest.raises(ipusim.Error) as caught, ipusim.GenerationSession(path, tiles=8, **options) as session:
        session.generate(PROMPTS[:1], 2)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "context", "cause"),
    [("mistral_optimum", 21, "sliding window"), ("gpt2_torch", 33, "causal mask"), ("gpt2_merged", 33, "causal mask")],
)
def test_a_context_that_would_change_the_result_is_refused(name, context, cause):
    assert cause in refusal(DATA / f"{name}.onnx", context=context)
    assert_generates(DATA / f"{name}.onnx", [(PROMPTS[0] * 5)[: context - 3]], context=context - 1)


def node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs, [output], **attributes)


def constant(name, value):
    return node("Constant", [], name, value=numpy_helper.from_array(np.asarray(value)))


def drop_input(graph, name):
    graph.input.remove(next(each for each in graph.input if each.name == name))


def with_positions_from_the_past(graph):
    drop_input(graph, "position_ids")
    graph.node.extend([constant("zero", [0]), constant("one", 1)])
    graph.node.append(node("Shape", ["past_key_values.0.key"], "first", start=2, end=3))
    graph.node.append(node("Shape", ["attention_mask"], "stop", start=1))
    graph.node.extend(node("Squeeze", [name], f"{name} scalar") for name in ("first", "stop"))
    graph.node.append(node("Range", ["first scalar", "stop scalar", "one"], "counted"))
    graph.node.append(node("Unsqueeze", ["counted", "zero"], "position_ids"))


def ignoring_the_mask(graph):
    for each in graph.node:
        each.input[:] = ["ones" if name == "attention_mask" else name for name in each.input]
    ones = numpy_helper.from_array(np.ones(1, np.int64))
    graph.node.extend(
        [node("Shape", ["attention_mask"], "size"), node("ConstantOfShape", ["size"], "ones", value=ones)]
    )


def with_other_angles_for_long_texts(graph):
    attentions = [each for each in graph.node if each.op_type == "GroupQueryAttention"]
    total, cosines, sines = attentions[0].input[6:9]
    graph.node.extend([constant("short", np.int32(12)), node("Greater", [total, "short"], "is long")])
    graph.node.append(node("Where", ["is long", sines, cosines], "chosen"))
    for each in attentions:
        each.input[7] = "chosen"


def with_the_last_logits_only(graph):
    next(each for each in graph.node if "logits" in each.output).output[0] = "all"
    graph.node.extend([constant("end", [-1]), node("Gather", ["all", "end"], "logits", axis=1)])


def test_an_export_with_logits_for_its_last_token_only(tmp_path):
    assert_generates(changed("llama_optimum", tmp_path, with_the_last_logits_only))


def with_a_size(name, axis, size):
    def change(graph):
        next(each for each in graph.input if each.name == name).type.tensor_type.shape.dim[axis].dim_value = size

    return change


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llama_optimum", with_positions_from_the_past, "export it with the input position_ids"),
        ("llama_optimum", ignoring_the_mask, "does not hide what its attention_mask masks"),
        ("llama_genai_int4", with_other_angles_for_long_texts, "Rotary scaling"),
        ("llama_optimum", with_a_size("input_ids", 1, 1), "any number of tokens"),
        ("llama_optimum", with_a_size("past_key_values.1.key", 2, 8), "any number of tokens"),
        ("llama_optimum", with_a_size("input_ids", 0, 3), "fixed to a batch of 3"),
        ("llama_optimum", lambda graph: graph.output.pop(), "lacks the output present.1.value"),
        ("llama_optimum", lambda graph: graph.input.append(helper.make_tensor_value_info("x", 1, [1])), "the input x"),
    ],
)
def test_exports_that_do_not_suit_a_fixed_cache_are_refused(tmp_path, name, change, cause):
    assert cause in refusal(changed(name, tmp_path, change), context=16)


def test_files_that_are_missing_or_ambiguous_are_refused(tmp_path):
    assert "no decoder with a cache" in refusal(DATA.parent / "pytorch" / "llama_dynamo.onnx")
    assert "several ONNX models" in refusal(DATA)
    assert "absent.onnx" in refusal(tmp_path / "absent.onnx")
    onnx.save(onnx.load(DATA / "llama_optimum.onnx"), tmp_path / "a.onnx", save_as_external_data=True, location="data")
    (tmp_path / "data").unlink()
    assert "data is missing" in refusal(tmp_path, context=16)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2}], ids=str)
def test_a_shared_buffer_in_blocks(options):
    path, tokens = DATA / "llama_genai_int4.onnx", np.random.default_rng(0).integers(40, size=150).tolist()
    assert_generates(path, [tokens, tokens[:3]], context=160, tiles=3, allow_oom=True, **options)

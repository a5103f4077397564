"""`from_torch` and `to_torch`, against PyTorch's own forward pass, autograd and optimisers."""

import base64
import collections
import copy
import dataclasses
import gzip
import logging
import re
import subprocess
import sys
import types

import numpy as np
import onnx
import pytest

import ipusim
from ipusim.cli import main
from support.chips import text_model
from support.manual import ROOT, blocks
from support.models import onnxruntime_outputs
from support.pytorch import (
    array,
    assert_close,
    check_run,
    check_state,
    check_training,
    functional,
    net,
    nn,
    shapes,
    torch,
)

thorough = pytest.mark.thorough


def cases(table, *quick):
    """Runs a test for each row's value. Those that are not named here are thorough."""
    rows = [pytest.param(row, id=name, marks=() if name in quick else thorough) for name, row in table.items()]
    return pytest.mark.parametrize("case", rows)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(6, 4)


def residual(self, image):
    y = self.stem(image)
    y = y + self.block(y)
    return self.fc(y.relu().mean((2, 3)))


def residual_net():
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
    return net(residual, stem=nn.Conv2d(3, 4, 3, 2), block=block)


@pytest.fixture(scope="module")
def cnn():
    """In training mode, and with one frozen weight."""
    torch.manual_seed(0)
    module, images = residual_net(), torch.randn(8, 3, 9, 9)
    module.stem.bias.requires_grad = False
    return types.SimpleNamespace(module=module, images=images, model=ipusim.from_torch(module, (images[:3],)))


@pytest.fixture(scope="module")
def mlp():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 3)).eval(), torch.randn(8, 4)
    return types.SimpleNamespace(module=module, x=x, model=ipusim.from_torch(module, x[:1]))


# The manual, and life without PyTorch


def test_the_readme_goes_from_a_module_to_a_report_in_three_lines(x, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (code,) = (each for each in blocks(ROOT / "README.md", "python") if "import torch" in each)
    assert sum(bool(line) and not line.startswith("import") for line in code.splitlines()) == 3
    exec(code, {})
    data = re.search(r"H4sI[\w+/=]+", (tmp_path / "report.html").read_text())[0]  # gzip's first bytes, in Base64.
    assert b"self_attn" in gzip.decompress(base64.b64decode(data))
    assert capfd.readouterr() == ("", "")


def test_the_guides_programs_run(x, capsys):
    names = {}
    for code in blocks(ROOT / "docs" / "pytorch.md", "python"):
        exec(code, names)
    *_, first, _, third, trained = map(float, capsys.readouterr().out.splitlines()[1:])
    assert trained < third < first


@pytest.mark.parametrize("missing", ["torch", "onnxscript"])
def test_a_missing_package_is_named_with_its_extra(missing, monkeypatch):
    module = None if missing == "torch" else nn.ReLU()
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ipusim.Error, match=rf"from_torch needs .* cannot be imported .*{missing}.*'\.\[torch\]'"):
        ipusim.from_torch(module, ())


def test_an_old_pytorch_is_refused(monkeypatch):
    old = torch.torch_version.TorchVersion("2.9.1")
    monkeypatch.setattr("torch.__version__", old)
    with pytest.raises(ipusim.Error, match=r"needs PyTorch 2\.13 or newer, not 2\.9\.1"):
        ipusim.from_torch(nn.ReLU(), ())


def test_ipusim_does_not_import_pytorch():
    code = "import sys; from ipusim import *; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=False).returncode == 0


@thorough
def test_the_terminal_stays_empty_in_a_new_process(x):
    code = """
import torch, ipusim
ipusim.from_torch(torch.nn.LSTM(4, 4, 2, dropout=0.5), (torch.ones(3, 2, 4),))
try:
    ipusim.from_torch(torch.nn.BatchNorm1d(4, momentum=None), (torch.ones(3, 4),))
except ipusim.Error:
    print("refused")
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("refused\n", "")


# Running


@pytest.mark.parametrize("batch", [1, 8])
def test_the_batch_is_symbolic(mlp, batch):
    assert shapes([*mlp.model.graph.input, *mlp.model.graph.output]) == {"input": ["batch", 4], "output": ["batch", 3]}
    check_run(mlp.model, mlp.module, mlp.x[:batch])


def test_the_profile_has_the_modules_names_and_the_examples_batch(cnn):
    summary = ipusim.estimate(cnn.model, tiles=4, fuse=False).summary()
    found = {row["name"]: row["type"] for row in summary["ops"]}
    assert {"stem": "Conv", "block.0": "Conv", "block.1": "BatchNormalization", "fc": "Gemm"}.items() <= found.items()
    assert summary == ipusim.estimate(cnn.model, tiles=4, fuse=False, dims={"batch": 3}).summary()
    assert any("changes its buffers (block.1.running_mean and 2 more)" in note for note in summary["notes"])
    assert {each.name for each in cnn.model.graph.initializer} == cnn.module.state_dict().keys()
    assert __file__.encode() not in cnn.model.SerializeToString()


@thorough
def test_a_norm_in_training_mode_needs_several_values(x):
    model = ipusim.from_torch(nn.BatchNorm1d(4), (x,))
    with pytest.raises(ipusim.Error, match="more than one value for each channel; call module"):
        ipusim.estimate(model, dims={"batch": 1})


def test_a_model_runs_on_several_chips(mlp):
    check_run(mlp.model, mlp.module, mlp.x, ipus=2, micro_batches=2, replicas=2, pins={"3": 1})
    check_run(mlp.model, mlp.module, mlp.x, tensor_parallel=2)
    in_parts = {"tiles": 4, "micro_batches": 4}  # The example's batch of 1 is rounded up.
    whole = ipusim.estimate(mlp.model, dims={"batch": 4}, **in_parts)
    assert ipusim.estimate(mlp.model, **in_parts).summary() == whole.summary()


def test_a_model_is_swept(mlp):
    rows = ipusim.sweep(mlp.model, {"batch": [2, 64]}, tiles=4)
    profiles = [ipusim.estimate(mlp.model, dims={"batch": batch}, tiles=4) for batch in (2, 64)]
    assert [row["cycles"] for row in rows] == [profile.cycles.total for profile in profiles]
    assert rows[0]["cycles"] < rows[1]["cycles"]


@thorough
def test_a_model_runs_trains_and_is_swept_on_ray(cnn):
    check_run(cnn.model, cnn.module, cnn.images, backend="ray", actors=2)
    check_training(cnn.model, cnn.module, cnn.images, backend="ray", actors=2)
    grid = {"batch": [2, 4], "tiles": [4]}
    assert ipusim.sweep(cnn.model, grid, backend="ray", actors=2) == ipusim.sweep(cnn.model, grid)


@thorough
def test_a_saved_model_serves_the_command_line(mlp, tmp_path, capsys):
    onnx.save(mlp.model, path := tmp_path / "mlp.onnx")
    assert main(["run", str(path), "--tiles", "4", "--check"]) == 0
    assert "Check passed" in capsys.readouterr().err


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def test_arguments_and_results_may_be_nested(x):
    def forward(self, x, pair, *, shifts, scale=1.0, mask=None):
        y = self.fc(x) * scale + pair.left * pair.right - shifts["all"]
        return {"y": y, "more": (y, None, x), "size": 3}

    module, args, kwargs = net(forward), (x, Pair(x, x)), {"shifts": {"all": x[0]}, "scale": 2.5, "mask": None}
    model = ipusim.from_torch(module, args, kwargs)
    feeds = {name: torch.randn(3, 4) for name in ("x", "pair.left", "pair.right")} | {"shifts.all": torch.randn(4)}
    outputs = ipusim.Session(model, tiles=4).run(feeds)
    first, left, right, shift = feeds.values()
    expected = module(first, Pair(left, right), shifts={"all": shift}, scale=2.5)["y"]
    assert list(outputs) == ["y", "more.0", "more.2"]
    for found, tensor in zip(outputs.values(), (expected, expected, first), strict=True):
        assert_close(found, tensor)


@thorough
def test_variadic_arguments_and_named_tuples_give_their_names(x):
    result = collections.namedtuple("result", ["total", "product"])
    module = net(lambda self, *terms, **named: result(sum(terms), terms[0] * named["gain"]))
    model = ipusim.from_torch(module, (x, x), {"gain": x})
    outputs = ipusim.Session(model, tiles=4).run({"terms.0": x, "terms.1": 2 * x, "gain": 5 * x})
    assert_close(outputs["total"], 3 * x)
    assert_close(outputs["product"], 5 * x * x)


@cases({"bfloat16": "bfloat16", "float16": "float16"}, "bfloat16")
def test_a_half_module_keeps_its_type(case, x):
    dtype = getattr(torch, case)
    module, x = nn.Linear(4, 4).to(dtype), x.to(dtype).requires_grad_()
    model, before = ipusim.from_torch(module, (x,)), array(module.bias)
    found = ipusim.Session(model, tiles=4).run({"input": x})["output"]
    assert found.dtype.name == case
    assert_close(found, module(x), torch.finfo(dtype).eps)
    session = ipusim.TrainingSession(model, ipusim.SGD(1), loss="mse", tiles=4)
    session.step({"input": x}, x)
    functional.mse_loss(module(x), x).backward()
    ipusim.to_torch(module, session.weights())
    assert_close(array(module.bias), torch.from_numpy(before) - module.bias.grad, 2 * torch.finfo(dtype).eps)


def test_the_module_and_pytorchs_state_stay_as_they_were(x):
    def forward(self, x):
        self.last = self.drop(self.norm(self.fc(x)))
        self.history.append(self.last)
        return self.last

    module = net(forward, norm=nn.BatchNorm1d(4), drop=nn.Dropout().eval(), history=(history := []))
    twin, weight, random = copy.deepcopy(module), module.fc.weight, torch.get_rng_state()
    with torch.inference_mode():
        ipusim.from_torch(module, (x,))
    assert (vars(module).keys(), history) == (vars(twin).keys(), [])
    assert module.history is history
    assert module.fc.weight is weight
    assert [each.training for each in module.modules()] == [True, True, True, False]
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert logging.getLogger().isEnabledFor(logging.ERROR)


# Symbolic sizes


def test_named_axes_vary(x):
    module = net(lambda self, x: functional.scaled_dot_product_attention(self.fc(x), x, x, is_causal=True))
    model = ipusim.from_torch(module, (x.view(2, 3, 4),), dynamic_axes={"x": {0: "batch", -2: "tokens"}})
    assert shapes(model.graph.output) == {"output": ["batch", "tokens", 4]}
    check_run(model, module, torch.randn(3, 7, 4))
    check_run(model, module, torch.randn(1, 1, 4))


@thorough
def test_a_batch_that_cannot_vary_is_fixed_with_a_note(x):
    module = net(lambda self, x: x.view(len(x), 2, 2) * 2)
    model = ipusim.from_torch(module, (x,))
    assert shapes(model.graph.input) == {"x": [6, 4]}
    assert "needs axis 0 of x to be 6" in check_run(model, module, x).summary()["notes"][0]


@thorough
def test_a_new_tensor_may_have_a_symbolic_shape(x):
    def forward(self, x):
        distances = torch.arange(x.shape[0])[None] - torch.arange(x.shape[0])[:, None]
        return torch.min(distances, torch.full_like(distances, 2)).float() @ x

    check_run(ipusim.from_torch(module := net(forward), (x,)), module, x[:5])


BOUNDED = {
    "a branch": (lambda self, x: x * (2 if x.shape[0] < 8 else 3), 7, 8, "at most 7"),
    "a branch for 1": (lambda self, x: x * (2 if x.shape[0] == 1 else 3), 2, 1, "at least 2"),
    "a slice of a table": (lambda self, x: x + torch.arange(9.0)[: x.shape[0], None], 9, 10, "at most 9"),
    "a squeeze": (lambda self, x: x[:, :1].squeeze(), 2, 1, "at least 2"),
}


@cases(BOUNDED, "a branch for 1")
def test_sizes_that_would_be_traced_otherwise_are_refused(case, x):
    forward, allowed, refused, bound = case
    model = ipusim.from_torch(module := net(forward), (x,))
    check_run(model, module, torch.randn(allowed, 4))
    with pytest.raises(ipusim.Error, match=f"batch is {refused}, but the module was traced for {bound}"):
        ipusim.estimate(model, dims={"batch": refused})


AXES = {
    "fixed": (lambda self, x, y: self.fc(x), {"x": {1: "width"}}, "needs axis 1 of x to be 4"),
    "equal": (
        lambda self, x, y: torch.stack([x, y]),
        {"x": {0: "a"}, "y": {0: "b"}},
        "to be equal; give them one name",
    ),
    "even": (lambda self, x, y: x * (2 if x.shape[0] % 2 else 3), {"x": {0: "n"}}, "works as traced only if"),
}


@cases(AXES)
def test_named_axes_that_cannot_vary_are_refused(case, x):
    forward, axes, message = case
    with pytest.raises(ipusim.Error, match=message):
        ipusim.from_torch(net(forward), (x, x), dynamic_axes=axes)


@thorough
def test_pytorchs_sequence_layers_say_where_their_batch_is(x):
    lstm, state = nn.LSTM(4, 3, batch_first=True), torch.zeros(1, 1, 3)
    found = shapes(ipusim.from_torch(lstm, (x[None], (state, state))).graph.input)
    assert found == {"input": ["batch", 6, 4], "hx.0": [1, "batch", 3], "hx.1": [1, "batch", 3]}
    layer, mask = nn.TransformerEncoderLayer(4, 2, 8).eval(), torch.zeros(5, 5)
    found = shapes(ipusim.from_torch(layer, (torch.ones(5, 5, 4), mask, mask)).graph.input)
    assert found == {"src": [5, "batch", 4], "src_mask": [5, 5], "src_key_padding_mask": ["batch", 5]}


# The meta device


def hugging_face(name, config, **settings):
    transformers = pytest.importorskip("transformers")  # Also in CI, which does not have it.
    return getattr(transformers, name)(getattr(transformers, config)(**settings))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 2)


ARCHITECTURES = {
    "mlp": lambda: (nn.Sequential(nn.Linear(784, 512), nn.GELU(), nn.Linear(512, 10)), torch.ones(32, 784)),
    "residual": lambda: (residual_net(), torch.ones(8, 3, 64, 64)),
    "encoder": lambda: (encoder(), torch.ones(2, 64, 256)),
    "lstm": lambda: (nn.LSTM(128, 256, 2), torch.ones(16, 8, 128)),
    "bert": lambda: (hugging_face("BertModel", "BertConfig", num_hidden_layers=2), torch.ones(2, 128).long()),
    "gpt2": lambda: (hugging_face("GPT2LMHeadModel", "GPT2Config", n_layer=2), torch.ones(1, 128).long()),
}


@cases(ARCHITECTURES, "mlp")
def test_the_meta_device_gives_the_real_estimate_and_no_run(case):
    module, example = case()
    with torch.device("meta"):
        hollow, _ = case()
    models = [ipusim.from_torch(each.eval(), (example,)) for each in (module, hollow)]
    real, estimated = (ipusim.estimate(model).summary() for model in models)
    assert (estimated["cycles"], estimated["memory"]) == (real["cycles"], real["memory"])
    assert not any(each.raw_data for each in models[1].graph.initializer)
    session = ipusim.Session(models[1])
    with pytest.raises(ipusim.Error, match="has no values, since its module was on PyTorch's meta device"):
        session.run(dict.fromkeys(session.inputs, example))


@thorough
def test_the_meta_device_sizes_a_training_step_also_from_a_file(cnn, tmp_path):
    onnx.save(ipusim.from_torch(copy.deepcopy(cnn.module).to("meta"), (cnn.images[:3],)), tmp_path / "meta.onnx")
    real, hollow = (
        ipusim.TrainingSession(each, ipusim.Adam(), tiles=4) for each in (cnn.model, tmp_path / "meta.onnx")
    )
    assert hollow.estimate().cycles == real.estimate().cycles
    with pytest.raises(ipusim.Error, match="meta device"):
        hollow.step({"image": cnn.images}, [0] * 8)


# Training


PIPELINE = {"ipus": 2, "micro_batches": 2}


@cases({"whole": {}, "pipelined": PIPELINE, "recomputed": PIPELINE | {"recompute": True}}, "whole", "recomputed")
def test_training_follows_pytorch_with_batch_norm_and_a_frozen_weight(case, cnn):
    session = check_training(cnn.model, cnn.module, cnn.images, parts=case.get("micro_batches", 1), **case)
    assert set(session.trainable) == dict(cnn.module.named_parameters()).keys() - {"stem.bias"}


def test_adamw_and_cross_entropy_follow_pytorch(mlp):
    twin, labels = copy.deepcopy(mlp.module), torch.arange(8) % 3
    optimizer = torch.optim.AdamW(twin.parameters(), 0.01)
    session = ipusim.TrainingSession(mlp.model, ipusim.AdamW(0.01), tiles=4, replicas=2)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := functional.cross_entropy(twin(mlp.x), labels)).backward()
        optimizer.step()
        assert session.step({"input": mlp.x}, labels).loss == pytest.approx(loss.item(), rel=1e-5)
    check_state(copy.deepcopy(mlp.module), session.weights(), twin)


def tied():
    module = nn.Sequential(nn.Embedding(5, 4, padding_idx=1), nn.Linear(4, 5))
    module[1].weight = module[0].weight
    nn.init.normal_(module[0].weight)
    return module, torch.arange(12).view(4, 3) % 5


def stopped(self, x):
    with torch.no_grad():
        gain = self.fc(x)
    y = (self.fc(x) * gain).tanh()
    return y + (y.round() - y).detach() + y * y.data


def stateful(self, x):
    """Its buffers are changed in place, assigned, shifted along, and only written."""
    y = self.fc(x)
    mean = y.detach().mean(0)
    self.average.mul_(0.9).add_(0.1 * mean)
    self.older, self.old = self.old, self.old * 0.5 + mean
    self.seen.copy_(mean)
    return y - self.average + self.older


def biased_attention(self, x):
    heads = self.fc(x).view(-1, 3, 2, 2).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads, self.bias).transpose(1, 2).reshape(-1, 4)


def keyless_attention(self, x):
    """Some queries see no key, by a mask of flags and by one of floats."""
    y, hidden = self.fc(x), torch.arange(3) >= torch.arange(3)[:, None]
    y = y + functional.scaled_dot_product_attention(y, y, y, ~hidden, scale=0.3)
    return self.heads(y, y, y, attn_mask=hidden, need_weights=False)[0]


def scattered_means(self, x):
    y, groups = self.fc(x), x.argmax(1, keepdim=True).expand(-1, 4) // 2
    in_place = x.clone().scatter_reduce_(1, groups, y, reduce="mean", include_self=False)
    return torch.scatter_reduce(x, 1, groups, y, "mean") + in_place


def far_from_zero(self, x):
    y = self.fc(x) * 200
    return (functional.logsigmoid(y) + torch.logaddexp(y, x * 200) + torch.logaddexp(y, y) + y.logcumsumexp(1)) / 200


def class_losses(self, x):
    logits, labels, weight = self.fc(x), x.argmax(1), torch.tensor([1, 0, 2, 0.5])
    return torch.stack(
        [
            functional.cross_entropy(logits, labels, label_smoothing=0.2),
            functional.cross_entropy(logits, labels, weight, ignore_index=2, label_smoothing=0.2),
            functional.cross_entropy(logits.T[None], labels[None], weight, reduction="none", label_smoothing=0.2)[0, 1],
            functional.cross_entropy(logits, labels, reduction="none").square().mean(),
            functional.nll_loss(logits, labels, weight, reduction="none").sum(),
            functional.cross_entropy(logits, x.softmax(1), weight, label_smoothing=0.2),
            functional.cross_entropy(logits[0], x[0].softmax(0), reduction="sum"),
        ]
    )


def recurrent(layer):
    return net(lambda self, x: self.layer(x)[0], layer=layer), torch.randn(3, 5, 4)


def after_a_layer(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers), torch.randn(6, 4)


def on_rows(forward, **members):
    return net(forward, **members), torch.randn(6, 4)


def padded_bags(self, x):
    """With a bag that is all padding and, where there are offsets, an empty one."""
    table, offsets, found = self.fc.weight, torch.tensor([0, 3, 3, 6, 9]), []
    for mode in ("sum", "mean", "max"):
        shares = x.flatten() / 4 if mode == "sum" else None
        found.append(functional.embedding_bag(x, table, mode=mode, padding_idx=-3))
        settings = {"per_sample_weights": shares, "include_last_offset": mode == "mean", "padding_idx": 1}
        found.append(functional.embedding_bag(x.flatten(), table, offsets, mode=mode, **settings))
    return torch.cat(found)


TRAINED = {
    "padded bags": lambda: (net(padded_bags), torch.tensor([[1, 2, 3], [1, 1, 1], [0, 1, 0]])),
    "tied weights and padding_idx": tied,
    "stopped gradients": lambda: on_rows(stopped),
    "buffers": lambda: on_rows(stateful, **{name: torch.randn(4) for name in ("average", "old", "older", "seen")}),
    "a scalar parameter": lambda: on_rows(lambda self, x: x * self.mask, mask=nn.Parameter(torch.tensor(1.0))),
    "a norm called twice": lambda: on_rows(lambda self, x: self.bn(self.fc(self.bn(x))), bn=nn.BatchNorm1d(4)),
    "a norm in eval mode": lambda: after_a_layer(nn.BatchNorm1d(4).eval()),
    "a bare norm": lambda: after_a_layer(nn.BatchNorm1d(4, affine=False, track_running_stats=False)),
    "spectral norm": lambda: after_a_layer(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))),
    "cond": lambda: on_rows(lambda self, x: torch.cond(x.sum() > 0, self.fc, lambda x: -self.fc(x), (x,))),
    "vmap": lambda: on_rows(lambda self, x: torch.vmap(self.fc)(x)),
    "squeeze": lambda: on_rows(lambda self, x: self.fc(x)[:, None].squeeze((1, 2))),
    "checkpoint": lambda: on_rows(lambda self, x: torch.utils.checkpoint.checkpoint(self.fc, x, use_reentrant=False)),
    "losses over classes": lambda: on_rows(class_losses),
    "a learnt mask": lambda: (net(biased_attention, bias=nn.Parameter(torch.randn(1, 2, 3, 3))), torch.randn(2, 3, 4)),
    "queries without keys": lambda: (
        net(keyless_attention, heads=nn.MultiheadAttention(4, 2, batch_first=True)),
        torch.randn(2, 3, 4),
    ),
    "logarithms far from zero": lambda: on_rows(far_from_zero),
    "scattered means": lambda: on_rows(scattered_means),
    "lstm": lambda: recurrent(nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True)),
    "projected lstm": lambda: recurrent(nn.LSTM(4, 3, proj_size=2, batch_first=True)),
    "gru": lambda: recurrent(nn.GRU(4, 3)),
    "transformer": lambda: (nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), torch.randn(3, 5, 4)),
}


@cases(TRAINED, "tied weights and padding_idx", "stopped gradients", "buffers")
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_runs_and_training_follow_pytorch(case):
    torch.manual_seed(0)
    module, x = case()
    model = ipusim.from_torch(module, (x,))
    check_run(model, module, x)
    check_training(model, module, x)


@thorough
def test_other_runtimes_run_a_model_with_ipusims_own_operators(x):
    module = nn.Sequential(net(stopped), nn.BatchNorm1d(4))
    model = ipusim.from_torch(module, (x,))
    onnx.checker.check_model(model, full_check=True)
    assert_close(onnxruntime_outputs(model, {"input": x.numpy()})["output"], module(x))


def dropped_attention(self, x):
    """With one key, each weight is 1 unless it is dropped."""
    x = x.view(-1, 4, 1, 1)
    return functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25).view(-1, 4)


@cases({"plain": lambda self, x: functional.dropout(x, 0.25, self.training), "attention": dropped_attention}, "plain")
def test_dropout_drops_in_training_mode_and_its_gradient_has_the_same_mask(case, x):
    session = ipusim.Session(ipusim.from_torch(net(case), (x,)), tiles=4, gradients=["x"])
    first, second = (session.run({"x": torch.ones(1000, 4)}) for _ in range(2))
    np.testing.assert_allclose(np.unique(first["output"]), [0, 4 / 3], 1e-6)
    assert (first["output"] == 0).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(first["x.grad"], first["output"], 1e-6)
    assert (first["output"] != second["output"]).any()


SMALL_BERT = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
LANGUAGE_MODELS = {
    "bert": lambda: hugging_face("BertForMaskedLM", "BertConfig", vocab_size=50, **SMALL_BERT),
    "gpt2": lambda: hugging_face("GPT2LMHeadModel", "GPT2Config", vocab_size=50, n_embd=16, n_head=2, n_layer=2),
}


@cases(LANGUAGE_MODELS)
def test_a_language_model_trains_on_its_own_loss_at_another_length(case, x):
    module = case().eval()
    tokens, twin = torch.randint(50, (3, 7)), copy.deepcopy(module)
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(7) < torch.tensor([[7], [5], [6]])), "labels": tokens}
    example, axes = {name: each[:2, :4] for name, each in batch.items()}, {0: "batch", 1: "tokens"}
    model = ipusim.from_torch(module, kwargs=example, dynamic_axes=dict.fromkeys(batch, axes))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    session = ipusim.TrainingSession(model, ipusim.SGD(0.1), loss="output", output="loss", tiles=4)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := twin(**batch).loss).backward()
        optimizer.step()
        assert session.step(batch).loss == pytest.approx(loss.item(), rel=1e-5)
    check_state(module, session.weights(), twin)


def own_backward(self, x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: -gradient)

    return Reverse.apply(self.fc(x))


def hooked(self, x):
    (y := self.fc(x)).register_hook(torch.neg)
    return y


def binarised(self, x):
    (y := self.fc(x)).data.sign_()
    return y


def clamped(self, x):
    self.fc.weight.data.clamp_(-0.1, 0.1)
    return self.fc(x)


def growing(self, x):
    self.memory = torch.cat([self.memory, x])
    return self.fc(x) + self.memory.sum(0)


def in_inference_mode(self, x):
    with torch.inference_mode():
        gain = self.fc(x)
    return self.fc(x) + gain


UNTRAINABLE = {
    "function": (lambda: on_rows(own_backward), "autograd.Function Reverse has a backward of its own"),
    "hook": (lambda: on_rows(hooked), "registers a hook"),
    "activation": (lambda: on_rows(binarised), "sign_ changes a tensor that takes a gradient"),
    "parameter": (lambda: on_rows(clamped), "changes the parameter fc.weight"),
    "buffer": (lambda: on_rows(growing, memory=torch.ones(1, 4)), "gives the buffer memory another shape"),
    "inference": (lambda: on_rows(in_inference_mode), "torch.inference_mode"),
    "frequency": (lambda: (nn.Embedding(5, 4, scale_grad_by_freq=True), torch.arange(4)), "scale_grad_by_freq"),
    "instance": (lambda: (nn.InstanceNorm1d(4, track_running_stats=True), torch.randn(3, 4, 5)), "InstanceNorm"),
}


@cases(UNTRAINABLE, "function")
def test_a_module_whose_gradients_would_differ_runs_but_does_not_train(case):
    (module, x), message = case[0](), case[1]
    check_run(model := ipusim.from_torch(module, (x,)), module, x)
    with pytest.raises(ipusim.Error, match=message):
        ipusim.TrainingSession(model, ipusim.SGD())
    with pytest.raises(ipusim.Error, match=message):
        ipusim.Session(model, gradients=[model.graph.input[0].name])


def test_to_torch_copies_all_the_weights_or_none():
    module, zeros = nn.Linear(4, 4), np.zeros(4, np.float32)
    for wrong, message in [({"other": zeros}, "no parameter or buffer called other"), ({"weight": zeros}, r"\[4, 4\]")]:
        with pytest.raises(ipusim.Error, match=message):
            ipusim.to_torch(module, {"bias": zeros} | wrong)
    assert module.bias.any()
    with pytest.raises(ipusim.Error, match="bias is on the meta device"):
        ipusim.to_torch(module.to("meta"), {"bias": zeros})


# Errors


def branching(self, x):
    return self.fc(x) if x.sum() > 0 else x


def new_data(self, x):
    self.fc.weight.data = self.fc.weight.data.sign()
    return self.fc(x)


UNEXPORTABLE = {
    "branch": (
        branching,
        r"depends on the values in a tensor; use torch.where.*\n.*test_pytorch.py:\d+: return self.fc",
    ),
    "shape": (lambda self, x: self.fc(x[:, :3]), r"reduction dim(?s:.*)F.linear"),
    "numpy": (lambda self, x: torch.from_numpy(x.numpy()), r"\.numpy\(\) is not supported"),
    "operator": (lambda self, x: torch.linalg.svdvals(x), "No ONNX function found .*svd"),
    "divisor": (lambda self, x: functional.avg_pool2d(x[None], 2, divisor_override=3), "ignores a pool's divisor"),
    "draws": (lambda self, x: x.softmax(1).multinomial(2), "only with replacement"),
    "data": (new_data, "assignment to a tensor's .data; use copy_"),
}


@cases(UNEXPORTABLE, "branch", "data")
def test_a_module_that_cannot_be_exported_gives_the_cause_and_no_noise(case, x, capfd):
    forward, message = case
    with pytest.raises(ipusim.Error, match=f"^PyTorch cannot export Net: .*{message}") as caught:
        ipusim.from_torch(net(forward), (x,))
    assert len(str(caught.value).splitlines()) <= 3
    assert capfd.readouterr() == ("", "")


MISTAKES = {
    "is a torch.nn.Module, not function": lambda x: ipusim.from_torch(branching, (x,)),
    "missing a required argument: 'input'": lambda x: ipusim.from_torch(nn.ReLU()),
    "then a mapping of keywords": lambda x: ipusim.from_torch(nn.ReLU(), {"input": x}),
    "example of input is a ndarray": lambda x: ipusim.from_torch(nn.ReLU(), (x.numpy(),)),
    "call the module once first": lambda x: ipusim.from_torch(nn.LazyLinear(4), x),
    "TorchScript; give the ReLU": lambda x: ipusim.from_torch(torch.jit.script(nn.ReLU()), x),
    "returns no tensor": lambda x: ipusim.from_torch(net(lambda self, x: None), x),
    "gives each input's axes a name": lambda x: ipusim.from_torch(nn.ReLU(), x, dynamic_axes={"input": [0]}),
    "no input called x": lambda x: ipusim.from_torch(nn.ReLU(), x, dynamic_axes={"x": {0: "n"}}),
    "no axis 2": lambda x: ipusim.from_torch(nn.ReLU(), x, dynamic_axes={"input": {2: "n"}}),
    "n is both 6 and 4": lambda x: ipusim.from_torch(nn.ReLU(), x, dynamic_axes={"input": {0: "n", 1: "n"}}),
    "needs an example input": lambda x: ipusim.estimate(nn.ReLU()),
    "give ipusim.from_torch": lambda x: ipusim.sweep(nn.ReLU(), {"tiles": [1]}),
    "x is not an array": lambda x: ipusim.Session("example:mlp").run({"x": x.to("meta")}),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_mistakes_are_named(message, x):
    with pytest.raises(ipusim.Error, match=message):
        MISTAKES[message](x)


@pytest.mark.parametrize("text", ["{", "[]", '{"newer": 1}', '{"sizes": {"n": -1}}', '{"updates": {"a": 1}}'])
def test_damaged_metadata_is_refused(text):
    model = text_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    model.metadata_props.add(key="ipusim.hints", value=text)
    with pytest.raises(ipusim.Error, match="is damaged"):
        ipusim.estimate(model)

import json

import numpy as np
import pytest

OPTIONS = "run model.onnx --input x=x.npy --tiles 4 --precision float16"


@pytest.fixture(autouse=True)
def _overflowing(save_model):
    save_model('g (float[2] x) => (float[2] y) { ["[red]"] big = Mul(x, x) y = Tanh(big) }')
    np.save("x.npy", np.float32([1, 300]))


def test_numerics_names_the_node_and_leaves_the_profile_alone(cli):
    assert "[red] (Mul) is the first to overflow" in cli(f"{OPTIONS} --numerics").out
    summary = json.loads(cli(f"{OPTIONS} --numerics --json").out)
    assert summary.pop("numerics")["first_fault"]["name"] == "[red]"
    assert summary == json.loads(cli(f"{OPTIONS} --json").out)


def test_tensor_saves_an_intermediate_value(cli):
    assert cli(f"{OPTIONS} --tensor big --half-overflow clip --outputs out.npz").status == 0
    assert np.load("out.npz")["big"].tolist() == [1, 65504]
    assert cli(f"{OPTIONS} --tensor bog").status == 2


def test_both_faults_of_the_first_node_are_told(cli, save_model):
    save_model("g (float[2] x) => (float[2] y) <float[2] z = {0, 0.001}> { y = Div(x, z) }")
    np.save("x.npy", np.float32([0, 300]))
    assert ", and to make a NaN, in 1 value(s).\n" in cli(f"{OPTIONS} --numerics").out

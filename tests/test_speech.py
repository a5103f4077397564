"""Real speech synthesisers, which compute the length of their own output."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import ipusim
from support.models import onnxruntime_outputs

pytestmark = pytest.mark.thorough


def test_a_piper_voice_without_noise_matches_onnxruntime():
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    session = ipusim.Session(path)
    for seed, slowness in ((0, 1), (1, 1.3)):
        phonemes = np.random.default_rng(seed).integers(1, 100, (1, 20))
        feeds = {"input": phonemes, "input_lengths": np.array([20]), "scales": np.float32([0, slowness, 0])}
        np.testing.assert_allclose(session.run(feeds)["output"], onnxruntime_outputs(path, feeds)["output"], atol=1e-4)


def log_spectrum(waveform):
    frames = np.lib.stride_tricks.sliding_window_view(waveform[0].astype(float), 1024)[::256]
    return np.log(np.abs(np.fft.rfft(frames * np.hanning(1024)))).ravel()


def test_kokoro_has_onnxruntimes_length_and_a_close_spectrum():
    """It takes the phases of bins that hold only rounding errors. With onnxruntime's phases, the samples agree too."""
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    phases = "/decoder/decoder/generator/Where_1_output_0"
    model.graph.output.add(name=phases)
    style = np.random.default_rng(2).standard_normal((1, 256)).astype(np.float32) * 0.03
    feeds = {"input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]), "style": style, "speed": np.float32([1])}
    expected = onnxruntime_outputs(model, feeds)
    waveform = ipusim.Session(model).run(feeds)["waveform"]
    assert waveform.shape == expected["waveform"].shape
    assert np.corrcoef(log_spectrum(waveform), log_spectrum(expected["waveform"]))[0, 1] > 0.9

    model.graph.output.pop()
    model.graph.node.remove(next(node for node in model.graph.node if phases in node.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(expected[phases], phases))
    error = ipusim.Session(model).run(feeds)["waveform"] - expected["waveform"]
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected["waveform"])

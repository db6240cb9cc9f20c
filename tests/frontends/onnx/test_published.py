"""Files as their authors published them, against onnxruntime."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import mlx_kiln as kiln
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import assert_same, onnxruntime_outputs

pytestmark = pytest.mark.slow


def both(path, feeds):
    results = kiln.compile(path).run(feeds)
    return [np.array(x) for x in results.values()], onnxruntime_outputs(path, feeds)


def minilm(file):
    ids = Draw(0).integers(1000, 20_000, (2, 9))
    mask = (np.arange(9) < [[9], [6]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), feeds


def test_minilm():
    assert_same(*both(*minilm("model.onnx")), 1e-4)


def test_quantised_minilm():
    """One activation that rounds the other way changes all later ones by whole steps, so the
    yardstick is the error of quantisation itself."""
    (ours,), (theirs,) = both(*minilm("model_quantized.onnx"))
    (unquantised,) = onnxruntime_outputs(*minilm("model.onnx"))
    assert np.linalg.norm(ours - theirs) < 0.25 * np.linalg.norm(theirs - unquantised)


def test_piper_voice():
    path = hf_hub_download(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    feeds = {
        "input": phonemes,
        "input_lengths": np.array([phonemes.size]),
        "scales": np.float32([0, 1, 0]),  # no noise, at normal speed
    }
    assert_same(*both(path, feeds), 1e-4)

"""Real models, from the ONNX file to PyTorch's result."""

from pathlib import Path

import numpy as np
import pytest

import mlx_kiln as kiln
from tests.models.exports import OUTPUT, all_cases, export
from tests.support import EVERYTHING, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

CASES = {case.name: case for case in all_cases()}
QUICK = {
    "sd_vae_decoder_legacy17_dyn",
    "sd_vae_decoder_dynamo23_fp16",
    "flux2_decoder_legacy17",
    "taesd_decoder_legacy17",
    "unet2d_legacy17",
    "cogvideox_decoder_legacy17",
    "monai_dynunet_legacy17",
    "qwen3vl_vision_legacy17",
    "vit_dynamo18",
    "resnet_legacy17",
    "whisper_encoder_legacy17",
    "norm_zoo_legacy17",
    "norm_zoo_dynamo18",
    "rms_norm_dynamo18",
}
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
SMALL = {"group_norm.fused_elements": EVERYTHING, "attention.score_bytes": EVERYTHING}
LARGE = {
    "group_norm.fused_elements": 0,
    "attention.score_bytes": 4096,
    "conv.winograd_channels": 0,
    "conv.winograd_positions": 0,
}
OPTIONS = {
    "auto": {},
    "generated-large": {"kernels": "generated", "thresholds": LARGE},
    "generated-small": {"kernels": "generated", "thresholds": SMALL},
    "auto-large": {"thresholds": LARGE},
    "mixed": {"precision": "mixed"},
    "mixed-large": {"precision": "mixed", "thresholds": LARGE},
}
QUICK_OPTIONS = {
    "sd_vae_decoder_legacy17_dyn": ["auto", "generated-large", "auto-large", "mixed"],
    "sd_vae_decoder_dynamo23_fp16": ["generated-large"],
}
RUNS = [
    pytest.param(name, option, marks=() if is_quick else pytest.mark.slow)
    for name in CASES
    for option in OPTIONS
    for is_quick in [name in QUICK and option in QUICK_OPTIONS.get(name, ["auto"])]
]


@pytest.fixture(scope="session")
def exported(request, tmp_path_factory):
    folder = Path(request.config.getoption("--exports") or tmp_path_factory.mktemp("exports"))
    folder.mkdir(parents=True, exist_ok=True)

    def files(name):
        if not (folder / f"{name}.expected.npz").exists():
            export(CASES[name], folder)
        stems = [name, f"{name}.alt"][: 1 + CASES[name].dynamic]
        arrays = [
            [dict(np.load(folder / f"{stem}.{part}.npz")) for part in ("inputs", "expected")]
            for stem in stems
        ]
        return folder / f"{name}.onnx", arrays

    return files


@pytest.mark.parametrize(("name", "option"), RUNS)
def test_matches_pytorch(exported, name, option):
    path, examples = exported(name)
    model = kiln.compile(path, **OPTIONS[option])
    is_half = CASES[name].half or "mixed" in option
    for inputs, expected in examples:
        result = model.run(inputs)[OUTPUT]
        assert str(result.dtype).endswith("float16" if CASES[name].half else "float32")
        assert_close(result, expected[OUTPUT], 1e-2 if is_half else 1e-4)


@pytest.mark.parametrize("option", ["auto", "generated-large", "auto-large", "mixed"])
@pytest.mark.parametrize("name", NAMES)
def test_patterns_are_recognised_and_fused(exported, name, option):
    path, ((inputs, _), *_) = exported(name)
    model = kiln.compile(path, target="host", **OPTIONS[option])
    steps = model.plan({key: array.shape for key, array in inputs.items()}).steps
    for step in steps:
        assert not {"erf", "softmax", "sqrt"} & set(step.ops), step
        assert "sigmoid" not in step.ops or step.op == "group_norm", step
        is_modulated_norm = name.startswith("cogvideox") and step.op == "group_norm"
        assert "upsample" not in step.ops or step.op == "conv" or is_modulated_norm, step
        if step.op.endswith("_norm"):
            assert step.kind == "generated", step
            assert step.launches <= (1 if step.variant == "fused" else 3), step
    if "vae" in name or "flux" in name or "taesd" in name:
        assert all(step.op != "transpose" for step in steps[2:-2])
        assert all(step.ops not in (("cast",), ("silu",)) for step in steps[2:-2])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_half_precision_is_within_twice_the_error_of_autocast(exported, name, precision):
    path, ((inputs, expected), *_) = exported(name)
    result = np.array(kiln.compile(path, precision=precision).run(inputs)[OUTPUT])
    # A float16 file's output is rounded, whatever autocast gives.
    outputs = (result, expected["autocast"].astype(result.dtype))
    ours, theirs = (np.linalg.norm(x.astype(float) - expected[OUTPUT]) for x in outputs)
    assert ours <= max(2 * theirs, 1e-5 * np.linalg.norm(expected[OUTPUT])), ours / theirs

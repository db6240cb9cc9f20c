"""onnx's own node tests, through the backend. Each passes, or says that it is unsupported."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.loader import load_model_tests

import mlx_kiln as kiln
from mlx_kiln import onnx_backend

RANDOM = ("test_bernoulli", "test_training_dropout")
"""Their expected values come from NumPy's generator, so only their types can be compared."""

HALF_ROUNDED = ("test_attention_4d_causal_fp16_expanded",)
"""Their expected values were rounded to float16 at every step. A value or two of ours lie just
outside onnx's tolerance, so they are held against float64 instead."""


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, **options):
    """ "passed", "random", "unsupported", or what went wrong."""
    try:
        prepared = onnx_backend.prepare(case.model, **options)
        for inputs, outputs in case.data_sets:
            results = prepared.run([as_array(x) for x in inputs])
            for actual, expected in zip(results, map(as_array, outputs), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
                if not case.name.startswith(RANDOM):
                    compare(actual, expected, case)
    except kiln.UnsupportedError:
        return "unsupported"
    except (AssertionError, kiln.KilnError) as error:
        return f"{case.name}: {error}"
    return "random" if case.name.startswith(RANDOM) else "passed"


def compare(actual, expected, case):
    """With the tolerances of onnx's own runner."""
    if expected.dtype.name == "bfloat16":
        wide = (x.astype(np.float32) for x in (actual, expected))
        np.testing.assert_allclose(*wide, rtol=max(case.rtol, 2**-6), atol=case.atol)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kernels", ["stock", pytest.param("auto", marks=pytest.mark.slow)])
def test_node_cases_pass_or_are_refused(kernels):
    cases = [case for case in node_cases() if case.name not in HALF_ROUNDED]
    counts = Counter(outcome(case, kernels=kernels) for case in cases)
    assert set(counts) == {"passed", "random", "unsupported"}
    assert counts["passed"] >= 1940


@pytest.mark.parametrize("name", HALF_ROUNDED)
def test_a_half_rounded_case_is_as_near_the_truth_as_its_expected_values(name):
    case = next(case for case in node_cases() if case.name == name)
    inputs, (expected,) = case.data_sets[0]
    wide = (torch.tensor(x, dtype=torch.float64) for x in inputs)
    truth = torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).numpy()
    (actual,) = onnx_backend.run_model(case.model, inputs)
    assert np.abs(actual - truth).max() <= np.abs(expected - truth).max()


def test_every_resize_case_passes_with_the_default_kernels():
    cases = [
        case for case in node_cases() if case.name.startswith(("test_resize", "test_upsample"))
    ]
    assert len(cases) >= 40
    assert {outcome(case) for case in cases} == {"passed"}


def test_run_node():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["difference"])
    outputs = onnx_backend.run_node(node, [np.int32([5, 7]), np.int32(2)])
    np.testing.assert_array_equal(outputs["difference"], np.int32([3, 5]), strict=True)


def test_the_backend_says_what_it_cannot_run():
    model = next(case.model for case in node_cases() if case.name == "test_string_concat")
    assert not onnx_backend.is_compatible(model)
    with pytest.raises(kiln.UnsupportedError, match="CUDA"):
        onnx_backend.prepare(node_cases()[0].model, "CUDA")

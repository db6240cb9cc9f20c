"""onnx's own node tests, through the backend. Each passes, or says that it is unsupported."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import mlx_kiln as kiln
from mlx_kiln import onnx_backend

RANDOM = ("test_bernoulli", "test_training_dropout")
"""Their expected values come from NumPy's generator, so only their types can be compared."""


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
    counts = Counter(outcome(case, kernels=kernels) for case in node_cases())
    assert set(counts) == {"passed", "random", "unsupported"}
    assert counts["passed"] >= 1940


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

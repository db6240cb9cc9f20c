"""PyTorch's own samples of its ops, compiled, against eager PyTorch."""

import os
import random
import warnings
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import mlx_kiln as kiln
from mlx_kiln.torch_backend import backend

SAMPLES = int(os.environ.get("KILN_OPINFO_SAMPLES", 4))
"""For each op and type."""
QUICK_CASES, PARTS = 40, 16
DTYPES = (torch.float32, torch.float16, torch.int64)
TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of the result's largest element."""
UNINITIALISED = ("empty", "new_empty", "resize_")
"""Ops whose names start like this give memory that nothing has written to."""
WITH_HALF_COORDINATES = ("grid_sample", "grid_sampler_2d", "grid_sampler_3d")
"""PyTorch's CPU rounds their coordinates to half at each step. Its float32 result is the truth."""


@cache
def cases():
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if not op.name.startswith(UNINITIALISED)]
    return [(op, dtype) for op in ops for dtype in DTYPES if op.supports_dtype(dtype, "cpu")]


def samples(op, dtype, has_gradient):
    torch.manual_seed(0)
    every = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    return random.Random(0).sample(every, min(SAMPLES, len(every)))


def difference(got, expected):
    if not isinstance(expected, torch.Tensor):
        return "" if got == expected or got != got else f"{got}, not {expected}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    got, expected = got.to_dense(), expected.to_dense()
    if expected.is_complex():
        got, expected = (torch.view_as_real(x.resolve_conj()) for x in (got, expected))
    finite = expected[expected.isfinite()].double().abs()
    allowed = TOLERANCES.get(expected.dtype, 0) * max(finite.max() if finite.numel() else 0, 0.1)
    try:
        torch.testing.assert_close(got, expected, rtol=0, atol=float(allowed), equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return ""


def outcome(function, tensors):
    """The results, the gradients if there are any, and the arguments afterwards."""
    torch.manual_seed(1)
    results, gradients = tree_leaves(function(*tensors)), []
    inputs, ends = (
        [x for x in each if getattr(x, "requires_grad", 0)] for each in (tensors, results)
    )
    if inputs and ends:
        seeds = [torch.randn(x.shape, dtype=x.dtype) for x in ends]
        gradients = torch.autograd.grad(ends, inputs, seeds, materialize_grads=True)
    return [x.detach() if torch.is_tensor(x) else x for x in (*results, *gradients, *tensors)]


def fault(op, sample, compiler):
    leaves, form = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    operator = op.op

    def function(*tensors):
        given = dict(zip(places, tensors))  # noqa: B905  (Dynamo traces this)
        positional, named = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], form)
        return operator(*positional, **named)

    tensors = [leaves[i] for i in places]
    originals = tree_map(torch.clone, tensors)
    try:
        expected = tree_map(
            lambda x: x.clone() if torch.is_tensor(x) else x, outcome(function, tensors)
        )
    except Exception:  # some samples are of what PyTorch refuses
        return ""
    for tensor, original in zip(tensors, originals, strict=True):
        if difference(tensor, original):
            tensor.detach().copy_(original)
    torch.compiler.reset()
    try:
        got = outcome(compiler(function), tensors)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    if len(got) != len(expected):
        return f"{len(got)} results, not {len(expected)}"
    found = next(filter(None, map(difference, got, expected)), "")
    if found and op.name.endswith(WITH_HALF_COORDINATES):
        wide = outcome(function, [x.float() for x in tensors])
        return difference(got[0], wide[0].to(expected[0].dtype))
    return found


def faults(op, dtype, has_gradient=False, **options):
    """Ours. A sample on which Dynamo alone disagrees with eager PyTorch is passed over."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings(
            "error", "(?!.*(DataDependent|backward pass))", kiln.FallbackWarning
        )
        for sample in samples(op, dtype, has_gradient):
            found = fault(op, sample, lambda f: torch.compile(f, backend=backend, options=options))
            if found and not fault(op, sample, lambda f: torch.compile(f, backend="eager")):
                yield f"{op.full_name} in {dtype}: {found}, for {sample.summary()}"


def test_a_seeded_choice_of_ops():
    chosen = random.Random(0).sample(cases(), QUICK_CASES)
    assert [x for op, dtype in chosen for x in faults(op, dtype, kernels="stock")] == []


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_op(part):
    chosen = cases()[part::PARTS]
    assert [x for op, dtype in chosen for x in faults(op, dtype, kernels="stock")] == []


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_every_gradient(part):
    chosen = [op for op, dtype in cases() if dtype is torch.float32 and op.supports_autograd]
    chosen = [op for op in chosen if op.name != "logcumsumexp"]  # its samples cancel at 10,000
    found = (faults(op, torch.float32, True, kernels="stock") for op in chosen[part::PARTS])
    assert [x for each in found for x in each] == []

import gc
import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from mlx_kiln.ir.verify import verify
from mlx_kiln.runtime.options import Options
from tests.runtime.networks import Network, decoder, unet
from tests.support import ROUNDING, assert_close

NO_WINDOWS = {"memory.window_bytes": 0, "memory.page_bytes": 16384}
"""What a run needs if it waits for every step, so that halving it takes strips on any target."""


def measured(model, arrays):
    """The output of a first run, and its peak with the weights and the inputs."""
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    output = model(**arrays)
    mx.eval(output)
    return output, mx.get_peak_memory() - before


def share_of_activations(graph, share, **options):
    plan = kiln.compile(graph, thresholds={"memory.window_bytes": 0}, **options).plan()
    return plan.weight_bytes + int(share * (plan.peak_bytes - plan.weight_bytes))


def smallest_limit(graph, **options):
    with pytest.raises(kiln.InputError, match="too small") as refusal:
        kiln.compile(graph, memory_limit=1, **options).plan()
    return int(re.search(r"smallest that works is (\d+) bytes", str(refusal.value))[1])


def flops(model):
    return sum(step.flops for step in model.plan().steps)


@pytest.mark.parametrize(
    ("network", "sizes"),
    [(decoder, (127, 65)), (unet, (253, 131)), (decoder, (41, 9, 11)), (unet, (81, 19, 21))],
)
def test_half_the_memory_gives_the_whole_image_answer(network, sizes):
    graph, arrays, expected = network(*sizes)
    limit = share_of_activations(graph, 0.5, kernels="generated")
    model = kiln.compile(graph, kernels="generated", memory_limit=limit)
    output, peak = measured(model, arrays)
    assert_close(output, expected, 1e-5)
    assert peak <= model.plan().peak_bytes <= limit

"""Seconds from the first import to a result, by phase. It needs a process of its own.

python -m benchmarks.first_result MODEL INPUTS.npz
"""

import json
import sys
import time


def phases(model_path, inputs_path):
    """Does each phase, and then yields its name."""
    import mlx.core as mx
    import numpy as np

    import mlx_kiln as kiln

    yield "imports"
    inputs = {name: mx.array(x) for name, x in np.load(inputs_path).items()}
    mx.eval(-mx.ones(2))
    yield "device"
    model = kiln.compile(model_path)
    yield "reading"
    model.plan({name: x.shape for name, x in inputs.items()})
    yield "planning"
    mx.eval(model.run(inputs))
    yield "first call"


def main():
    seconds, start = {}, time.perf_counter()
    for phase in phases(*sys.argv[1:]):
        seconds[phase] = time.perf_counter() - start - sum(seconds.values())
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()

"""Plans one ONNX file for Metal, and prints each plan's CPU seconds and kernels as JSON.

    python -P benchmarks/planning.py MODEL OPTIONS [SHAPE ...]

The arguments after the first are JSON. `compile_time` runs this in a new process for each row. It
imports nothing else of the repository's, so it can time any checkout that PYTHONPATH names.
"""

import json
import sys
import time

import onnx  # noqa: F401  # before the clock starts, whether or not a checkout imports it at once

import mlx_kiln as kiln


def plans(path, options, *shapes):
    """Yield the seconds and the kernels for each shape in turn. A refusal has no kernels."""
    start = time.process_time()
    model = kiln.compile(path, "metal", **options)
    for arguments in [[tuple(shape)] for shape in shapes] or [[]]:
        try:
            steps = model.plan(*arguments).steps
        except kiln.InputError as error:
            if "memory_limit" not in str(error):
                raise
            steps = []
        yield time.process_time() - start, sorted({name for x in steps for name in x.kernels})
        start = time.process_time()


if __name__ == "__main__":
    print(json.dumps(list(plans(sys.argv[1], *map(json.loads, sys.argv[2:])))))

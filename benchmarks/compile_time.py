"""Seconds to import a model and run the passes, for ever deeper decoders.

python -m benchmarks.compile_time [NODES ...]
"""

import sys
import time

import mlx_kiln as kiln
from benchmarks.measure import print_table
from mlx_kiln.cli.demo_model import small_decoder
from mlx_kiln.codegen.lower import lower
from mlx_kiln.compiler.choice import CHOOSING
from mlx_kiln.compiler.options import Options
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from mlx_kiln.passes.specialise import specialise

NODES_A_BLOCK = 19


def row(nodes):
    proto, settings = small_decoder(nodes // NODES_A_BLOCK), Options("metal").settings
    start = time.process_time()
    graph = kiln.load(proto)
    optimised = run_passes(
        NORMALISING | CHOOSING, specialise(graph, graph.input_types).graph, settings
    )
    middle = time.process_time()
    lower(optimised, settings)
    count, end = len(proto.graph.node), time.process_time()
    times = middle - start, 1000 * (middle - start) / count, 1000 * (end - middle) / count
    return [f"{count:,}", *(f"{seconds:.2f}" for seconds in times)]


if __name__ == "__main__":
    columns = ["ONNX nodes", "import and passes, s", "per 1,000 nodes", "codegen, per 1,000"]
    print_table(columns, map(row, map(int, sys.argv[1:] or (1000, 10_000, 50_000))))

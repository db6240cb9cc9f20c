"""Seconds to import a model and run the passes, for ever deeper decoders.

python -m benchmarks.compile_time [NODES ...]
"""

import sys
import time

import mlx_kiln as kiln
from benchmarks.measure import print_table
from mlx_kiln.cli.demo_model import small_decoder

NODES_A_BLOCK = 19


def row(nodes):
    proto, start = small_decoder(nodes // NODES_A_BLOCK), time.process_time()
    kiln.compile(proto, "metal").plan()
    count, seconds = len(proto.graph.node), time.process_time() - start
    return [f"{count:,}", f"{seconds:.2f}", f"{1000 * seconds / count:.2f}"]


if __name__ == "__main__":
    columns = ["ONNX nodes", "s", "per 1,000 nodes"]
    print_table(columns, map(row, map(int, sys.argv[1:] or (1000, 10_000, 50_000))))

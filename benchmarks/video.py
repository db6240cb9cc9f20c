"""Times whole clips through diffusers' video decoders, and a volume through MONAI's UNet.

    python -m benchmarks.video [--small] [--dtype float32] [--memory-limit 2GiB]
        [--peers NAME ...] [JOB ...]

Ours is the one line `kiln.compile(model)`. A limit adds a row. Every result is checked against
PyTorch in float32.
"""

import argparse
import gc
import sys
import time
from dataclasses import replace
from functools import partial

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.workloads import WORKLOADS, Workload

LEAST_PSNR = {torch.float16: 62, torch.bfloat16: 45, torch.float32: 100}
PEERS = ("eager", "torch.compile", "fastvae")
TIMED_MS, MOST_REPEATS = 3000, 15


def wan(small):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(**({"base_dim": 8, "num_res_blocks": 1} if small else {}))


def ltx(small):
    from diffusers import AutoencoderKLLTXVideo

    toy = {"decoder_block_out_channels": (8, 16, 16, 16), "decoder_layers_per_block": (1,) * 5}
    return AutoencoderKLLTXVideo(**(toy if small else {}))


JOBS = {
    "wan": Workload(wan, (1, 16, 21, 60, 104), (1, 16, 3, 2, 2)),  # 81 frames of 832x480
    "ltx": Workload(ltx, (1, 128, 16, 16, 24), (1, 128, 2, 2, 2)),  # 121 frames of 768x512
    "unet3d-128": WORKLOADS["unet3d-128"],
}


def built(name, dtype, small):
    """The model, whose norms' gains lie around 1, and its inputs."""
    workload = replace(JOBS[name], dtype=dtype)
    model = workload.model(small)
    for key, weight in model.named_parameters():
        if key.endswith("gamma"):
            weight.uniform_(0.5, 1.5)
    return model, list(workload.inputs(small).values())


def result_of(model, inputs):
    return model.decode(*inputs).sample if hasattr(model, "decode") else model(*inputs)


def call_of(who, model, inputs, memory_limit):
    if who == "fastvae":
        from fastvae import FastVAEDecoder

        return partial(FastVAEDecoder.from_vae(model).decode, *inputs)
    if who == "torch.compile":
        torch._dynamo.config.recompile_limit = 256
        for layer in (x for x in model.modules() if isinstance(x, torch.nn.Conv3d)):
            layer.to(memory_format=torch.channels_last_3d)
        getattr(model, "decoder", model).compile(dynamic=False)
    elif who == "mlx-kiln":
        model = kiln.compile(model, memory_limit=memory_limit)
    return partial(result_of, model, inputs)


def timed(call):
    """Repeat a call for a few seconds. One that takes longer is timed once."""
    once = measure.time_torch(call, 1, warm_ups=0)
    repeats = min(MOST_REPEATS, round(TIMED_MS / once.median))
    # With three, the median passes over the one call that races a plan's kernels.
    return measure.time_torch(call, max(3, repeats), warm_ups=1) if repeats > 1 else once


def rows(name, dtype, small, peers, memory_limit):
    model, inputs = built(name, dtype, small)
    wide = [x.float() if x.is_floating_point() else x for x in inputs]
    reference, first_row = result_of(model.float(), wide).cpu(), None
    ours = [("mlx-kiln", limit) for limit in dict.fromkeys((None, memory_limit))]
    for who, limit in (*ours, *((x, None) for x in peers if x != "fastvae" or name == "wan")):
        model = call = None
        torch.compiler.reset(), gc.collect(), mx.clear_cache(), torch.cuda.empty_cache()
        model, inputs = built(name, dtype, small)
        start = time.perf_counter()
        call = call_of(who, model, inputs, limit)
        result = call().cpu()
        first, psnr = time.perf_counter() - start, measure.psnr(result, reference)
        mx.reset_peak_memory()
        timing = timed(call)
        first_row = first_row or timing.median
        peak = mx.get_peak_memory() if who == "mlx-kiln" else timing.peak_bytes
        label, ratio = f"{who}, under {limit}" if limit else who, timing.median / first_row
        yield label, timing, f"{ratio:.2f}x", f"{first:.1f}", measure.gib(peak), f"{psnr:.1f}"
        if who == "mlx-kiln" and not psnr >= LEAST_PSNR[dtype]:
            sys.exit(f"{name}: our result does not match PyTorch's in float32")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--memory-limit")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(measure.describe_machine(), end="\n\n", flush=True)
    how = (getattr(torch, given.dtype), given.small, given.peers, given.memory_limit)
    columns = ["ms", "over mlx-kiln", "first result, s", "peak GiB", "PSNR, dB"]
    for name in given.jobs:
        measure.print_table([f"{name}, {given.dtype}", *columns], rows(name, *how))


if __name__ == "__main__":
    main()

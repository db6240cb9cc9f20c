"""Times whole clips through diffusers' video decoders, beside fastvae and torch.compile.

    python -m benchmarks.video [--small] [--dtype float32] [--memory-limit 2GiB]
        [--peers NAME ...] [MODEL ...]

Ours is the one line `kiln.compile(vae)`. Every result is checked against PyTorch in float32.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import partial

import mlx.core as mx
import torch

import mlx_kiln as kiln
from benchmarks import measure
from benchmarks.workloads import Workload

LEAST_PSNR = {torch.float16: 62, torch.bfloat16: 45, torch.float32: 100}
PEERS = ("eager", "torch.compile", "fastvae")


def wan(small):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(**({"base_dim": 8, "num_res_blocks": 1} if small else {}))


def ltx(small):
    from diffusers import AutoencoderKLLTXVideo

    toy = {"decoder_block_out_channels": (8, 16, 16, 16), "decoder_layers_per_block": (1,) * 5}
    return AutoencoderKLLTXVideo(**(toy if small else {}))


CLIPS = {
    "wan": Workload(wan, (1, 16, 21, 60, 104), (1, 16, 3, 2, 2)),  # 81 frames of 832x480
    "ltx": Workload(ltx, (1, 128, 16, 16, 24), (1, 128, 2, 2, 2)),  # 121 frames of 768x512
}


def built(name, dtype, small):
    """The autoencoder, whose norms' gains lie around 1, and a latent clip."""
    workload = replace(CLIPS[name], dtype=dtype)
    vae = workload.model(small)
    for key, weight in vae.named_parameters():
        if key.endswith("gamma"):
            weight.uniform_(0.5, 1.5)
    return vae, workload.inputs(small)["x"]


def decoder_of(who, name, dtype, small, options):
    vae, latents = built(name, dtype, small)
    if who == "fastvae":
        from fastvae import FastVAEDecoder

        return partial(FastVAEDecoder.from_vae(vae).decode, latents)
    if who == "torch.compile":
        torch._dynamo.config.recompile_limit = 256
        for layer in (x for x in vae.modules() if isinstance(x, torch.nn.Conv3d)):
            layer.to(memory_format=torch.channels_last_3d)
        vae.decoder = torch.compile(vae.decoder, dynamic=False)
    elif who == "mlx-kiln":
        vae = kiln.compile(vae, **options)
    return lambda: vae.decode(latents).sample


def rows(name, dtype, small, peers, options):
    vae, latents = built(name, dtype, small)
    reference = vae.float().decode(latents.float()).sample.cpu()
    del vae
    for who in ("mlx-kiln", *peers):
        if who == "fastvae" and name != "wan":
            continue
        decode, start = decoder_of(who, name, dtype, small, options), time.perf_counter()
        result = decode()
        result = getattr(result, "sample", result).cpu()
        first, psnr = time.perf_counter() - start, measure.psnr(result, reference)
        mx.reset_peak_memory()
        timing = measure.time_torch(decode, repeats=3)
        peak = mx.get_peak_memory() if who == "mlx-kiln" else timing.peak_bytes
        yield who, timing, f"{first:.1f}", measure.gib(peak), f"{psnr:.1f}"
        if who == "mlx-kiln" and not psnr >= LEAST_PSNR[dtype]:
            sys.exit(f"{name}: our result does not match PyTorch's in float32")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=CLIPS)
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--memory-limit")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print(measure.describe_machine(), end="\n\n", flush=True)
    how = (
        getattr(torch, given.dtype),
        given.small,
        given.peers,
        {"memory_limit": given.memory_limit},
    )
    for name in given.models:
        columns = [f"{name}, {given.dtype}", "ms", "First result, s", "Peak GiB", "PSNR, dB"]
        measure.print_table(columns, rows(name, *how))


if __name__ == "__main__":
    main()

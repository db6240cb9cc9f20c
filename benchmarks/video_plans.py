"""Plans published MLX video decoders for an M4 Max, beside stock MLX. It runs nothing.

    python -m benchmarks.video_plans [--memory-limit 2GiB] [--longer 10] [APP ...]

It needs mlx-gen, mlx-video-with-audio or ltx-core-mlx, whose code it takes unchanged.
"""

import argparse
import time

import mlx.core as mx
from mlx.utils import tree_map

import mlx_kiln as kiln
from benchmarks.measure import gib, print_table
from benchmarks.stock_model import AS_WRITTEN, stock_work


def mlx_gen():
    from mflux.models.wan.model.wan_vae.wan_2_2_vae import Wan2_2_VAE

    sizes = {"base_dim": 96, "decoder_base_dim": 96, "z_dim": 16, "patch_size": 1}
    vae = Wan2_2_VAE(**sizes, in_channels=3, out_channels=3, is_residual=False)
    del vae["encoder"]
    return vae, (1, 16, 21, 60, 104), mx.bfloat16


def mlx_video():
    from mlx_video.models.wan.vae import WanVAE

    return WanVAE(), (1, 16, 21, 60, 104), mx.float32


def ltx_2():
    from ltx_core_mlx.model.video_vae.video_vae import VideoDecoder

    return VideoDecoder(), (1, 128, 16, 16, 24), mx.bfloat16


APPS = {"mlx-gen": mlx_gen, "mlx-video": mlx_video, "ltx-2": ltx_2}


def stock_seconds(decode, latents):
    runner = kiln.compile(decode, "metal", chip="M4 Max", **AS_WRITTEN)._runner
    stages, _ = runner.planned(runner.by_name((latents,), {}))
    devices = (stage.solution.device for stage in stages)
    return sum(x.chip.seconds(stock_work(y, x)) for x, y in zip(devices, stages, strict=True))


def row(name, memory_limit, longer):
    vae, (*leading, frames, height, width), dtype = APPS[name]()
    vae.update(tree_map(lambda x: mx.full(x.shape, 0.01, dtype), vae.parameters()))
    latents = mx.zeros((*leading, longer * (frames - 1) + 1, height, width), dtype)
    mx.eval(vae, latents)
    start = time.process_time()
    plan = kiln.compile(vae.decode, "metal", chip="M4 Max", memory_limit=memory_limit).plan(latents)
    planning, seconds = time.process_time() - start, sum(step.seconds for step in plan.steps)
    kernels = len({kernel for step in plan.steps for kernel in step.kernels})
    ratio = stock_seconds(vae.decode, latents) / seconds
    return name, f"{seconds:.2f}", f"{ratio:.2f}x", gib(plan.peak_bytes), kernels, f"{planning:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", default=APPS)
    parser.add_argument("--memory-limit")
    parser.add_argument("--longer", type=int, default=1, help="times the usual frames")
    given = parser.parse_args()
    columns = ["App", "Modelled, s", "Over stock MLX", "Peak GiB", "Kernels", "Planning, CPU s"]
    print_table(columns, (row(name, given.memory_limit, given.longer) for name in given.apps))


if __name__ == "__main__":
    main()

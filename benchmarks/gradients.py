"""Times backward passes beside torch.compile, on the same PyTorch code.

    python -m benchmarks.gradients [--dtype T] [--side N] [--memory-limit L] JOB

`decoder` is the gradient of the sum of the VAE decoder's output, for its latent. `nnunet` is a
training step on two volumes, with cross-entropy and SGD. A peak adds MLX's to PyTorch's.
"""

import argparse
import copy
import time
from collections import Counter

import mlx.core as mx
import torch
from torch.nn import functional

import mlx_kiln as kiln
from benchmarks import measure, zoo_models
from benchmarks.models import channels_last
from benchmarks.workloads import WORKLOADS


def decoder(small, side):
    """The model in float32, its input, and what makes a job of any model like it."""
    workload = WORKLOADS["vae-1024"]
    model = workload.model(small).float().requires_grad_(False)
    x = workload.inputs(small)["x"][..., : side // 8, : side // 8].float().contiguous()

    def job(model, x):
        latent = x.detach().requires_grad_()
        return lambda: torch.autograd.grad(model(latent).float().sum(), latent)

    return model, x, job


def nnunet(small, side):
    model, inputs = zoo_models.built("nnunet", measure.TORCH_DEVICE, torch.float32, small)
    (one,) = inputs.values()
    x = torch.cat([one, one.flip(-1)])
    labels = torch.randint(25, (2, *x.shape[2:]), device=x.device)

    def job(model, x):
        weights = list(model.train().parameters())
        optimiser = torch.optim.SGD(weights, 1e-3)

        def step():
            optimiser.zero_grad()
            functional.cross_entropy(model(x), labels).backward()
            optimiser.step()
            return [weight.grad for weight in weights]

        return step

    return model.requires_grad_(), x, job


JOBS = {"decoder": (decoder, "float16"), "nnunet": (nnunet, "bfloat16")}


def flattened(gradients):
    return torch.cat([x.detach().flatten().float().cpu() for x in gradients])


def row(name, call, reference, is_ours):
    start = time.perf_counter()
    error = (flattened(call()) - reference).norm() / reference.norm()
    first = time.perf_counter() - start
    call()
    mx.reset_peak_memory()
    timing = measure.time_torch(torch.enable_grad()(call))
    peak = measure.gib(timing.peak_bytes + mx.get_peak_memory() * is_ours)
    return [name, timing, peak, f"{error:.1e}", f"{first:.0f}"]


def rows(options):
    build, usual = JOBS[options.job]
    model, x, job = build(options.small, options.side)
    dtype = getattr(torch, options.dtype or usual)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    reference = flattened(job(copy.deepcopy(model.to(dtype)).float(), x.to(dtype).float())())
    torch.backends.cudnn.benchmark, x = True, x.to(dtype)
    torch.cuda.empty_cache()
    model.cpu()
    ours = kiln.compile(copy.deepcopy(model).to(x.device), memory_limit=options.memory_limit)
    yield row("mlx-kiln", job(ours, x), reference, True)
    if options.profile:
        print_profile(ours.plan())
    del ours
    if options.memory_limit is None:
        torch._dynamo.reset()
        mx.clear_cache()
        moved, (moved_x,) = channels_last(model.to(x.device), {"x": x})
        model.cpu()
        peer = job(torch.compile(moved, disable=options.small), moved_x)
        yield row("torch.compile", peer, reference, False)


def print_profile(plan):
    times, counts = Counter(), Counter()
    for step in plan.steps:
        times[step.op, step.variant] += 1000 * step.seconds
        counts[step.op, step.variant] += step.launches
    for key, ms in times.most_common(12):
        print(f"  {' '.join(key)}: {ms:.2f} ms as modelled, in {counts[key]} launches")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the benchmark")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--side", type=int, default=512, help="of the decoder's picture")
    parser.add_argument("--memory-limit", help="only our own row is measured under it")
    parser.add_argument("--profile", action="store_true", help="where the plans spend their time")
    options = parser.parse_args()
    print(measure.describe_machine(), end="\n\n", flush=True)
    columns = [options.job, "ms", "Peak, GiB", "Error against float32", "First step, s"]
    measure.print_table(columns, rows(options))


if __name__ == "__main__":
    main()

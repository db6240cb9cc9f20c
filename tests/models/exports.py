"""Exports those models to ONNX the ways their users do, beside float32 PyTorch's results."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from tests.models import subjects
from tests.models.subjects import Entry, Inputs, Subject

SEED = 0
OUTPUT = "output"

Exporter = Literal["legacy", "dynamo"]


@dataclass(frozen=True)
class Case:
    """One model sent through one exporter configuration."""

    family: str
    build: Callable[[], Subject]
    exporter: Exporter
    opset: int
    dynamic: bool = False
    half: bool = False

    @property
    def name(self) -> str:
        suffix = "_dyn" * self.dynamic + "_fp16" * self.half
        return f"{self.family}_{self.exporter}{self.opset}{suffix}"


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """Redraw all weights, so no affine is the identity and no residual branch is zero."""
    for name, param in model.named_parameters():
        leaf = name.rpartition(".")[2]
        if leaf == "bias":
            param.normal_(0.0, 0.1)
        elif leaf == "gamma" or param.ndim == 1:  # norm scales and LayerScale
            param.uniform_(0.5, 1.5)
        elif leaf == "weight":
            param.normal_(0.0, param[0].numel() ** -0.5)
        else:  # class tokens and position tables
            param.normal_(0.0, 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("running_mean"):
            buffer.normal_(0.0, 0.1)
        elif name.endswith("running_var"):
            buffer.uniform_(0.5, 1.5)


def all_cases() -> list[Case]:
    def case(build: Callable[[], Subject], exporter: Exporter, opset: int, **flags: bool) -> Case:
        return Case(build.__name__, build, exporter, opset, **flags)

    legacy = partial(case, exporter="legacy", opset=17)
    dynamo = partial(case, exporter="dynamo", opset=18)
    both = (
        subjects.sd_vae_decoder,
        subjects.sd_vae_encoder,
        subjects.flux2_decoder,
        subjects.taesd_decoder,
        subjects.unet2d,
        subjects.unet2d_cond,
        subjects.cogvideox_decoder,
        subjects.monai_diffusion_unet3d,
        subjects.monai_autoencoder3d,
        subjects.monai_segresnet,
        subjects.monai_dynunet,
        subjects.qwen3vl_vision,
        subjects.resnet,
        subjects.vit,
        subjects.dinov2,
        subjects.whisper_encoder,
        subjects.norm_zoo,
    )
    cases = [via(build) for build in both for via in (legacy, dynamo)]
    # The legacy exporter has no translation for an operator in each of these three.
    cases += [
        dynamo(build)
        for build in (subjects.wan_decoder, subjects.bicubic_antialias, subjects.rms_norm)
    ]
    cases.append(legacy(subjects.wan_nearest_decoder))
    for via in (legacy, dynamo):
        cases.append(via(subjects.sd_vae_decoder, half=True))
        cases += [
            via(b, dynamic=True)
            for b in (subjects.sd_vae_decoder, subjects.unet2d_cond, subjects.dinov2)
        ]
    cases.append(legacy(subjects.monai_autoencoder3d, dynamic=True))
    cases.append(dynamo(subjects.sd_vae_decoder, opset=21))
    cases.append(dynamo(subjects.sd_vae_decoder, opset=23, dynamic=True))
    cases.append(dynamo(subjects.sd_vae_decoder, opset=23, half=True))
    modern = (
        subjects.sd_vae_decoder,
        subjects.unet2d_cond,
        subjects.qwen3vl_vision,
        subjects.vit,
        subjects.norm_zoo,
        subjects.rms_norm,
    )
    cases += [dynamo(build, opset=23) for build in modern]
    return cases


def save_arrays(stem: Path, entry: Entry, inputs: Inputs) -> None:
    wide = [x.float() if x.is_floating_point() else x for x in inputs.values()]
    with torch.no_grad():
        expected = entry(*wide)
        with torch.autocast("cpu", torch.float16):
            autocast = entry(*wide).float()
    if not (expected.isfinite().all() and expected.std() > 1e-2):
        raise ValueError("the reference output is trivial or not finite")
    np.savez(f"{stem}.inputs.npz", **{name: x.numpy() for name, x in inputs.items()})
    np.savez(f"{stem}.expected.npz", **{OUTPUT: expected.numpy()}, autocast=autocast.numpy())


def export(case: Case, outdir: Path) -> Path:
    torch.manual_seed(SEED)
    subject = case.build()
    reference = subject.entry.eval()
    randomise(reference)

    model, inputs = reference, subject.inputs
    if case.half:
        # The float32 reference uses the rounded weights, so any error is the runtime's own.
        model = copy.deepcopy(reference).half()
        reference.half().float()
        inputs = {k: x.half() if x.is_floating_point() else x for k, x in inputs.items()}

    options: dict[str, Any] = {}
    if case.exporter == "dynamo":
        options["external_data"] = False
        if case.dynamic:
            options["dynamic_shapes"] = (tuple(subject.axes[name] for name in inputs),)
    elif case.dynamic:
        options["dynamic_axes"] = subject.axes

    path = outdir / f"{case.name}.onnx"
    with torch.no_grad():
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=[OUTPUT],
            opset_version=case.opset,
            dynamo=case.exporter == "dynamo",
            verbose=False,
            **options,
        )
    save_arrays(outdir / case.name, reference, inputs)
    if case.dynamic:
        save_arrays(outdir / f"{case.name}.alt", reference, subject.alt_inputs)
    return path

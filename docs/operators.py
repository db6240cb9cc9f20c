"""Writes operators.md from the converters' signatures: `python -m docs.operators`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import torch
from onnx import __version__ as onnx_version
from onnx import defs

import mlx_kiln.frontends.onnx  # noqa: F401  (registers the converters)
from mlx_kiln.frontends.onnx.registry import SIGNATURES
from mlx_kiln.frontends.pytorch.decompositions import is_taken_apart, overload_named
from mlx_kiln.frontends.pytorch.dialect import CONVERTERS
from mlx_kiln.frontends.pytorch.importer import op_name

PAGE = Path(__file__).with_suffix(".md")


def signatures():
    newest = defs.onnx_opset_version()
    return {
        name.removeprefix("onnx."): SIGNATURES[name](newest)
        for name in sorted(SIGNATURES, key=lambda name: (not name.startswith("onnx."), name))
    }


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def converter_table():
    rows = ["| Operator | Read at compile time | Attribute values |", "|---|---|---|"]
    for name, signature in signatures().items():
        if signature.known is not None:
            choices = "; ".join(
                f"`{attribute}`: {', '.join(map(str, get_args(annotation)))}"
                for attribute, annotation in signature.attributes.items()
                if get_origin(annotation) is Literal
            )
            rows.append(f"| {name} | {listed(signature.known)} | {choices} |")
    return "\n".join(rows)


def core_aten_ops():
    names = (x for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::"))
    ops = filter(None, (overload_named(name.replace("::", ".")) for name in names))
    return [op for op in ops if torch.Tag.core in op.tags]


def aten_sections():
    def spelt(names):
        return listed(sorted(name.removeprefix("aten.") for name in names))

    others = [op for op in core_aten_ops() if op_name(op) not in CONVERTERS]
    return f"""## ATen: converted directly

[PyTorch modules](pytorch.md#ops-that-pytorch-runs) says which forms of these
PyTorch runs all the same.

{spelt(CONVERTERS)}.

## ATen: decomposed by PyTorch

These core ops, and most ops outside the core set, become others first.

{spelt(op_name(op) for op in others if is_taken_apart(op))}.

## ATen: left to PyTorch

These core ops, and any other that has no converter and no decomposition, run in PyTorch
between the compiled parts.

{spelt(op_name(op) for op in others if not is_taken_apart(op))}."""


def page():
    supported = signatures()
    bodies = [name for name, signature in supported.items() if signature.known is None]
    standard = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    return f"""# Operators

`python -m docs.operators` generates this page from the code, here with onnx {onnx_version}
and PyTorch {torch.__version__.partition("+")[0]}.
[ONNX models](onnx.md) explains opsets, element types and stages.

## ONNX: converted directly

An input that is read at compile time costs nothing when it is a constant or follows from shapes.
When it depends on the data, it ends a stage. Attributes with a fixed set of values are listed with
the values that are accepted.

{converter_table()}

## ONNX: expanded from the standard's function body

{listed(bodies)}.

## ONNX: not supported

{listed(sorted(standard - supported.keys()))}, and all other operators of other domains.

{aten_sections()}
"""


if __name__ == "__main__":
    PAGE.write_text(page())

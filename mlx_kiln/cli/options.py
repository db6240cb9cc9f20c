"""The options that commands share. They mirror the keywords of `compile`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path
from mlx_kiln.ir import Shape, TensorType

_Value = TypeVar("_Value")
Command = Callable[..., None]

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="The model's file or folder.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="[NAME=]1,16,64,64",
        help="The shape of a dynamic input. Name it if there are several.",
    ),
]
PagePath = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write a page to explore.")
]


def parse_pairs(
    usage: str, texts: list[str] | None, parse: Callable[[str], _Value]
) -> dict[str | None, _Value]:
    """Each NAME=VALUE by its name, and a bare VALUE by `None`."""
    pairs = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        try:
            pairs[name if equals else None] = parse(value)
        except ValueError:
            raise InputError(f"{usage}, not {text!r}") from None
    return pairs


def parse_shapes(texts: list[str] | None, expected: Mapping[str, TensorType]) -> dict[str, Shape]:
    """A shape without a name is for the only input, or else the only dynamic one."""
    usage = "--shape takes sizes, as in 1,16,64,64 or latent=1,16,64,64"
    shapes = parse_pairs(usage, texts, lambda x: tuple(map(int, x.split(","))) if x else ())
    named = {name: shape for name, shape in shapes.items() if name is not None}
    if None not in shapes:
        return named
    candidates = [name for name, type_ in expected.items() if not type_.is_static] or [*expected]
    if len(candidates) != 1:
        raise InputError(
            "say which input the shape is for: --shape NAME=N,N,... "
            f"The model takes {', '.join(map(repr, expected)) or 'no inputs'}"
        )
    return {candidates[0]: shapes[None]} | named


def require_shapes(shapes: Mapping[str, Shape], expected: Mapping[str, TensorType]) -> None:
    """Names the option. A misspelt name is left to the model, whose message lists its inputs."""
    for name, type_ in expected.items():
        if not type_.is_static and name not in shapes and shapes.keys() <= expected.keys():
            raise InputError(
                f"the shape of the input {name!r} is missing. It is {type_}: "
                f"give every size with --shape {name}=N,N,..."
            )


def require_folder_of(path: Path | None) -> None:
    """Found out before a long run, rather than after it."""
    if path and not user_path(path).parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")


def _thresholds(texts: list[str] | None) -> dict[str | None, int]:
    thresholds = parse_pairs("--threshold takes NAME=N", texts, int)
    if None in thresholds:
        raise InputError(f"--threshold takes NAME=N, not '{thresholds[None]}'")
    return thresholds


def _keywords(
    target: Annotated[str | None, typer.Option(help="auto, metal, cuda or host.")] = None,
    chip: Annotated[
        str | None, typer.Option(metavar="NAME", help='Plan for another chip, such as "M5 Pro".')
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="source, mixed, float16 or bfloat16.")
    ] = None,
    keep_float32: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep a node or a module in float32.")
    ] = None,
    kernels: Annotated[str | None, typer.Option(help="auto, generated or stock.")] = None,
    numerics: Annotated[str | None, typer.Option(help="fast, torch-x86_64 or torch-arm64.")] = None,
    memory_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Bytes, or like 1.5GiB; weights included.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option("--threshold", "--thresholds", metavar="NAME=N", help="Override a threshold."),
    ] = None,
    tune: Annotated[
        bool | None, typer.Option(help="Time each step's candidates on this device.")
    ] = None,
    disable: Annotated[
        list[str] | None, typer.Option(metavar="PASS", help="Leave a pass out.")
    ] = None,
    dump_dir: Annotated[
        Path | None, typer.Option(help="Write the IR after each pass, and each kernel, here.")
    ] = None,
    weights: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Replace weights, from a .safetensors or .npz file."),
    ] = None,
    lora: Annotated[
        list[str] | None, typer.Option(metavar="FILE[=SCALE]", help="Apply a LoRA adapter.")
    ] = None,
) -> dict[str, Any]:
    keywords = {
        "weights": weights or [],
        "loras": lora or [],
        "target": target,
        "chip": chip,
        "precision": precision,
        "keep_float32": keep_float32 or None,
        "kernels": kernels,
        "numerics": numerics,
        "memory_limit": memory_limit,
        "thresholds": _thresholds(threshold) or None,
        "tune": tune,
        "disable": disable or None,
        "dump_dir": dump_dir,
    }
    return {name: value for name, value in keywords.items() if value is not None}


def with_options(parameter: str, gather: Callable[..., object]) -> Callable[[Command], Command]:
    """Give a command the parameters of `gather` as options, and its result as `parameter`."""
    shared = inspect.signature(gather, eval_str=True).parameters

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        parameters = [*(p for name, p in own.items() if name != parameter), *shared.values()]

        @wraps(command)
        def gathering(**given: Any) -> None:
            gathered = gather(**{name: given.pop(name) for name in shared})
            command(**{parameter: gathered}, **given)

        gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathering.__annotations__ = {p.name: p.annotation for p in parameters}
        return gathering

    return decorate


with_compile_options = with_options("options", _keywords)

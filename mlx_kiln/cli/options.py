"""The options that commands share. They mirror the keywords of `compile`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path
from mlx_kiln.ir import Shape, TensorType

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="The model's file or folder.")]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1,16,64,64", help="The shape of a dynamic input."),
]
PagePath = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write a page to explore.")
]


def _pairs(usage: str, texts: list[str] | None, parse: Callable[[str], Any]) -> dict[str, Any]:
    pairs = {}
    for text in texts or ():
        try:
            name, value = text.rsplit("=", 1)
            pairs[name] = parse(value)
        except ValueError:
            raise InputError(f"{usage}, not {text!r}") from None
    return pairs


def parse_shapes(texts: list[str] | None) -> dict[str, Shape]:
    usage = "--shape takes an input's name and its sizes, as in latent=1,16,64,64"
    return _pairs(usage, texts, lambda text: tuple(map(int, text.split(","))) if text else ())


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


def _keywords(
    target: Annotated[str | None, typer.Option(help="auto, metal, cuda or host.")] = None,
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
) -> dict[str, Any]:
    keywords = {
        "target": target,
        "precision": precision,
        "keep_float32": keep_float32 or None,
        "kernels": kernels,
        "numerics": numerics,
        "memory_limit": memory_limit,
        "thresholds": _pairs("--threshold takes NAME=N", threshold, int) or None,
        "tune": tune,
        "disable": disable or None,
        "dump_dir": dump_dir,
    }
    return {name: value for name, value in keywords.items() if value is not None}


def with_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command those options. It receives them as the dict `options`."""
    shared = inspect.signature(_keywords, eval_str=True).parameters
    own = inspect.signature(command, eval_str=True).parameters
    parameters = [*(p for name, p in own.items() if name != "options"), *shared.values()]

    @wraps(command)
    def with_options(**given: Any) -> None:
        command(options=_keywords(**{name: given.pop(name) for name in shared}), **given)

    with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_options.__annotations__ = {p.name: p.annotation for p in parameters}
    return with_options

"""Reads a model file, and says what a file that is no model seems to be."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx.serialization import registry

from mlx_kiln.errors import ModelError
from mlx_kiln.frontends.onnx.wire import parse_apart
from mlx_kiln.ir import Array

_PROTOBUF_LIMIT = 2**31
_SYNTAX_ERRORS = (
    DecodeError,
    text_format.ParseError,
    json_format.ParseError,
    onnx.parser.ParseError,
)
_FROM_PYTORCH = "such as a PyTorch checkpoint: compile the module itself, or export it to ONNX"
_IMPOSTORS = {
    rb"\Z": "is empty",
    rb"version https://git-lfs": "is a Git LFS pointer: fetch the model with `git lfs pull`",
    rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "is an HTML page: download the raw file",
    rb"PK\x03\x04": f"is a zip archive, {_FROM_PYTORCH}",
    rb"\x80[\x02-\x05]": f"is a pickle, {_FROM_PYTORCH}",
    rb'.{4}\0{4}\{"': "is a safetensors file, which holds weights but no graph",
    rb"[\x05-\x28]\0{7}\d+\.\d+\.\d": (
        "is an .mlxfn file, which is not read: give kiln.compile the function that was exported"
    ),
    rb"GGUF": "is a GGUF file, not an ONNX model",
    rb".{4}ORTM": "is in ONNX Runtime's own format: use the .onnx file that it was made from",
}


def read_model(path: Path) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """Parse the file as `parse_apart` does, and leave any external weights where they are."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
        for signature, verdict in _IMPOSTORS.items():
            if re.match(signature, head, re.IGNORECASE | re.DOTALL):
                raise ModelError(f"{path} {verdict}")
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise ModelError(f"{path} is over 2 GiB, so it is no ONNX model: is it the weights?")
        if registry.get_format_from_file_extension(path.suffix) not in (None, "protobuf"):
            return onnx.load_model(path, load_external_data=False), {}
        with path.open("rb") as file:
            return parse_apart(file)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (*_SYNTAX_ERRORS, UnicodeDecodeError) as error:
        raise ModelError(f"{path} is truncated, damaged or not an ONNX model") from error

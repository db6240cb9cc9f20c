"""Moves a weight out of the safetensors file that is mapped for it, as `from_pretrained` leaves it.

Only memory that PyTorch owns can be watched for nothing. No one else writes to such a mapping, so
the move cannot be noticed, as it could for a NumPy array's memory.
"""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from mlx_kiln.frontends.pytorch.tensors import address_of, users_of_storage

_LONGEST_PATH = 4096
_HEADER_START = 8


def take_from_file(weight: torch.Tensor) -> None:
    """It stays where it is if another tensor is a view of it, which would no longer follow it."""
    storage = weight.untyped_storage()
    if not weight.is_cpu or storage.resizable() or storage.is_shared():
        return
    if users_of_storage(weight) == 1 and _is_safetensors(_file_at(address_of(weight))):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().clone()


def _file_at(address: int) -> str:
    """The path of the file that is mapped there; empty if there is none."""
    if sys.platform == "darwin":
        path = ctypes.create_string_buffer(_LONGEST_PATH)
        ctypes.CDLL(None).proc_regionfilename(
            os.getpid(), ctypes.c_uint64(address), path, len(path)
        )
        return os.fsdecode(path.value)
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, *fields = line.split(maxsplit=5)
        start, stop = (int(end, 16) for end in span.split(b"-"))
        if start <= address < stop:
            return os.fsdecode(b"".join(fields[4:]))
    return ""


def _is_safetensors(path: str) -> bool:
    """The hub's cache names its files by their hashes, so only the contents tell."""
    if not Path(path).is_file():  # such as a device, or a file that has been deleted
        return False
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(_HEADER_START + 2)[_HEADER_START:] == b'{"'
    return False

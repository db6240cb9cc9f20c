"""Users' paths, and writing a file whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlx_kiln.errors import InputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. A name that only starts like a user's folder stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for such a name)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What was at `path` stays there until the new file is complete."""
    destination = user_path(path).resolve()
    draft = destination.with_name(f".kiln-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            draft.unlink()

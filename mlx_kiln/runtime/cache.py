"""A disk cache that survives a kill, a corrupt entry and several processes at once."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("KILN_CACHE_DIR") or platformdirs.user_cache_dir("mlx-kiln"))


def cached(shelf: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returned for this key, now or in an earlier process."""
    path = cache_folder() / shelf / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError):
        entry = path.read_bytes()
        content = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == hashlib.sha256(content).digest():
            return content
    content = make()
    with suppress(OSError):  # a read-only or full disk costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(content).digest() + content)
        Path(draft.name).replace(path)
    return content

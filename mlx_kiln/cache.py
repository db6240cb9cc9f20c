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
    """Return what `make` gave for this key, now or in an earlier process."""
    if (content := read(shelf, key)) is None:
        write(shelf, key, content := make())
    return content


def read(shelf: str, key: str) -> bytes | None:
    """Return an entry, and mark it as used; None if it is missing or damaged."""
    path, content = _path(shelf, key), None
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            content = entry[_DIGEST_BYTES:]
            os.utime(path)
    return content


def write(shelf: str, key: str, content: bytes) -> None:
    path = _path(shelf, key)
    with suppress(OSError):  # a read-only or full disk costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(hashlib.sha256(content).digest() + content)
        Path(draft.name).replace(path)


def trim(shelf: str, most_bytes: int, most_entries: int) -> None:
    """Delete a shelf's least recently used entries, until it is within both limits."""
    with suppress(OSError), os.scandir(cache_folder() / shelf) as found:
        entries = sorted((-x.stat().st_mtime_ns, x.stat().st_size, x.path) for x in found)
        kept_bytes = 0
        for count, (_, size, path) in enumerate(entries, 1):
            if count > most_entries or kept_bytes + size > most_bytes:
                Path(path).unlink(missing_ok=True)
            else:
                kept_bytes += size


def _path(shelf: str, key: str) -> Path:
    return cache_folder() / shelf / hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()

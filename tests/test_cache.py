import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_kiln.cache import cached

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    return tmp_path / "shelf"


def never():
    raise AssertionError("the entry should have been found")


def another_process(script):
    imports = "import os, resource, signal, sys\nfrom mlx_kiln.cache import cached\n"
    command = [sys.executable, "-B", "-c", imports + script]
    return subprocess.Popen(command, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_an_entry_is_made_once_for_its_key():
    assert cached("shelf", "a", lambda: b"first") == b"first"
    assert cached("shelf", "../b", lambda: b"second") == b"second"
    assert cached("shelf", "a", never) == b"first"


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda e: e[:-1], lambda e: e[:-1] + b"?", lambda e: bytes(len(e))],
    ids=["emptied", "cut short", "changed", "zeroed"],
)
def test_a_corrupt_entry_is_made_again(shelf, damage):
    cached("shelf", "key", lambda: b"content")
    (entry,) = shelf.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("shelf", "key", lambda: b"remade") == b"remade"
    assert cached("shelf", "key", never) == b"remade"


def test_a_process_killed_halfway_through_writing_leaves_no_entry(shelf):
    # The system kills a process whose file outgrows this limit.
    script = """
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
cached("shelf", "key", lambda: bytes(100_000))
"""
    with another_process(script) as writer:
        assert writer.wait() == -signal.SIGXFSZ
    assert [draft.stat().st_size for draft in shelf.iterdir()] == [4096]
    assert cached("shelf", "key", lambda: b"whole") == b"whole"


def test_two_processes_that_make_one_entry_at_once_leave_it_whole(shelf):
    script = """
def make():
    print(flush=True)
    return sys.stdin.buffer.read(1) * 4_000_000
cached("shelf", "key", make)
"""
    with another_process(script) as first, another_process(script) as second:
        for writer in (first, second):
            writer.stdout.readline()  # both have missed before either writes
        for writer, byte in ((first, b"a"), (second, b"b")):
            writer.stdin.write(byte)
            writer.stdin.flush()
        assert (first.wait(), second.wait()) == (0, 0)
    assert cached("shelf", "key", never) in (b"a" * 4_000_000, b"b" * 4_000_000)
    assert len(list(shelf.iterdir())) == 1


def test_a_folder_that_cannot_be_written_costs_only_time(shelf):
    shelf.write_text("a file where the folder should be")
    assert cached("shelf", "key", lambda: b"content") == b"content"

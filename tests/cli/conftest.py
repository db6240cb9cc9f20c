import sys

import pytest

from mlx_kiln import cli


@pytest.fixture
def kiln(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder of its own, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kiln", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run

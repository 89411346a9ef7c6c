import sys

import pytest

from graphon_mv.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs graphon-mv in a new folder, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run

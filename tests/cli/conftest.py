from collections import namedtuple

import pytest

from feedframe.cli import main
from feedframe.detector.models import pretrained
from tests.support.darknet_files import write_small_model

CommandResult = namedtuple("CommandResult", "status stdout stderr")


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run the CLI in a temporary directory that contains small.weights, with downloads disabled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pretrained, "URLS", ())
    write_small_model(tmp_path)

    def run_command(*arguments):
        return CommandResult(main(list(map(str, arguments))), *capsys.readouterr())

    return run_command


@pytest.fixture
def get_cli_error(run_cli):
    """Run a command that must exit with status 1 and a one-line error, and return that line."""

    def run_command(*arguments):
        status, _, stderr = run_cli(*arguments)
        (line,) = stderr.splitlines()
        assert status == 1
        return line

    return run_command

import json

import pytest
from click.testing import CliRunner

from reprefix.cli import main


@pytest.fixture
def plan():
    """Runs `reprefix plan`. Gives the JSON, or with `text` the output, or with `fails` the error."""

    def run(line, *paths, text=False, fails=False):
        arguments = ["plan", *line.split(), *map(str, paths), *([] if text or fails else ["--json"])]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert bool(result.exit_code) == fails, result.output
        return result.output if text or fails else json.loads(result.stdout)

    return run

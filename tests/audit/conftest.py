import json

import pytest
from click.testing import CliRunner

from reprefix.cli import main
from tests.audit.exchanges import write


@pytest.fixture
def log(tmp_path):
    """Writes records as a log, and gives its path."""
    return lambda records, name="log.jsonl": write(tmp_path / name, records)


@pytest.fixture
def run():
    """Runs the command on a screen of 100 by 30, unless told another size."""

    def run(*arguments, size=(100, 30), **options):
        screen = {"COLUMNS": str(size[0]), "LINES": str(size[1])} | options.pop("env", {})
        return CliRunner().invoke(main, ["audit", *map(str, arguments)], env=screen, **options)

    return run


@pytest.fixture
def report(run):
    def report(*arguments):
        result = run(*arguments, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return report

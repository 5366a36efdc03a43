import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from reprefix.errors import InvalidInputError
from reprefix.logs.record import VERSION, Log, Record


def write(path, secrets=(), times=1, **fields):
    plain = {
        "url": "http://localhost/v1/messages",
        "request": {},
        "status": 200,
        "response": None,
        "sse": None,
    }
    log = Log(path)
    for _ in range(times):
        log.write(Record(reprefix=VERSION, time=datetime(2027, 1, 2, tzinfo=UTC), **plain | fields), secrets)
    log.close()


def test_the_first_version_of_the_line(tmp_path):
    write(tmp_path / "log", ttft_s=0.5, tenant="t", template="support")
    assert json.loads((tmp_path / "log").read_text()) == {
        "reprefix": 1,
        "time": "2027-01-02T00:00:00Z",
        "url": "http://localhost/v1/messages",
        "request": {},
        "status": 200,
        "response": None,
        "sse": None,
        "ttft_s": 0.5,
        "tenant": "t",
        "template": "support",
    }


def test_credentials_are_left_out(tmp_path):
    key = "sk-secret-0123456789"
    schema = {"properties": {"headers": {"type": "object"}}}
    request = {
        "api_key": "secret-1",
        "mcp_servers": [{"authorization_token": "secret-2"}],
        "tools": [{"type": "mcp", "headers": {"x": "secret-3"}}, {"input_schema": schema}],
    }
    url = "https://user:secret-4@host/path?key=secret-5&alt=sse"
    write(tmp_path / "log", [key, "path"], url=url, request=request, response={"error": f"bad key {key}"})
    line = (tmp_path / "log").read_text()
    assert "secret" not in line
    assert json.loads(line)["url"] == "https://host/path?alt=sse"
    assert json.loads(line)["request"]["tools"][1]["input_schema"] == schema
    assert request["api_key"] == "secret-1"


def test_an_old_file_is_made_private_and_its_torn_line_ended(tmp_path):
    path = tmp_path / "log"
    path.write_text('{"reprefix": 1, "ti')
    path.chmod(0o644)
    write(path, template="stray \udcff byte")
    assert json.loads(path.read_text().splitlines()[1])["template"] == "stray ? byte"
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_reported_once(caplog):
    write(Path("/dev/full"), times=3)
    assert caplog.text.count("No space left") == 1


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match="cannot write the log"):
        Log(tmp_path / "missing" / "log")

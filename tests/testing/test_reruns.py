import sys
import threading
import time
import uuid
from datetime import UTC, datetime

import pytest

from reprefix import Prompt
from reprefix.errors import InvalidInputError
from reprefix.testing import CacheAssertionError, assert_deterministic

NAMES = {"weigh", "book", "cancel"}


def test_a_clock_in_the_newest_message_is_in_its_place():
    def build(question):
        return Prompt("Help.", documents=NAMES).user(question, context={"now": datetime.now(UTC)})

    assert_deterministic(build, "Why?")


def with_tools():
    tools = [{"name": name, "input_schema": {}} for name in {*NAMES}]
    return {"model": "claude-sonnet-4-6", "tools": tools, "messages": [{"role": "user", "content": "Why?"}]}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: f"Today is {datetime.now(UTC):%A}. Help.", "with the clock.*volatile_text"),
        (lambda: [{"role": "user", "content": time.strftime("%H:%M. Why?")}], "with the clock"),
        (lambda: Prompt(f"Trace {uuid.uuid4()}"), r"on every run.*messages\[0\].content"),
        (with_tools, "with the hash seed.*tools_reordered"),
    ],
    ids=["date", "time", "id", "set"],
)
def test_what_varies_is_named(build, words):
    with pytest.raises(CacheAssertionError, match=f"(?s){words}"):
        assert_deterministic(build)


def test_a_date_fixed_at_import_is_found(tmp_path, monkeypatch):
    source = "import datetime\nTEXT = f'It is {datetime.date.today()}.'\nasync def build(): return TEXT\n"
    (tmp_path / "dated_application.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    build = __import__("dated_application").build
    with pytest.raises(CacheAssertionError, match="with the clock"):
        assert_deterministic(build)
    # Test runners load modules in this way: present, but not importable.
    monkeypatch.setattr(sys, "path", sys.path[1:])
    assert_deterministic(build)
    del sys.modules["dated_application"]


def test_a_function_that_cannot_run_elsewhere_is_no_pass():
    with pytest.raises(InvalidInputError, match="ZeroDivisionError"):
        assert_deterministic(lambda: 1 / 0)
    with pytest.raises(InvalidInputError, match="pickling"):
        assert_deterministic(str, threading.Lock())

"""The audit on public logs and recordings, and on faults planted in public text."""

import json

import pytest

from benchmarks.audit_agreement import agreements
from benchmarks.audit_causes import KINDS, mistakes


def test_every_case(shared, report):
    for name, expected in json.loads((shared / "cases" / "expected.json").read_text()).items():
        row = report(shared / "cases" / f"{name}.jsonl")["requests"][expected["line"] - 1]
        assert (row["line"], row["cause"]) == (expected["line"], expected["cause"]), name
        assert (row["path"] or "").startswith(expected["path"] or ""), name
        assert row["offset"] == expected.get("offset", row["offset"]), name


@pytest.mark.parametrize("kind", KINDS)
def test_planted_faults(shared, kind):
    tried, wrong = mistakes(shared / "data", kind, seeds=range(2))
    # An edit that leaves little stable text behind it loses little in a cache that matches inside a block.
    assert len(wrong) <= (tried // 4 if kind == "new_policy" else 0) and not any(wrong.values())


def test_cold_anthropic_recordings_are_predicted(shared):
    agreed = [agrees for cold, agrees, _ in agreements(shared / "data")["anthropic"] if cold]
    assert len(agreed) > 70 and sum(agreed) >= 0.95 * len(agreed)


def test_claude_code_s_transcripts(shared, report):
    found = report(shared / "data" / "logs" / "claude-code-transcripts")
    assert (found["summary"]["requests"], found["input"]["files"], found["input"]["bad"]) == (140, 7, 0)
    assert [finding["cause"] for finding in found["findings"]] == ["expired"]

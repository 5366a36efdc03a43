import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.plan.capacity import Blocks, BoundedCache, replay
from reprefix.plan.traces import _with_transcripts

TRACE = [[1, 2], [3, 4], [1, 2, 5], [3, 4]]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rows(block=512):
    return [
        {"timestamp": n, "input_length": block * len(ids), "hash_ids": ids} for n, ids in enumerate(TRACE)
    ]


@pytest.fixture
def file(tmp_path):
    def write(content):
        (path := tmp_path / "trace.jsonl").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return write


@pytest.mark.parametrize(("blocks", "hits"), [(1, 0), (3, 1), (4, 3), (5, 4)])
def test_eviction_takes_the_oldest_ends(plan, file, blocks, hits):
    assert plan(f"capacity --tokens {blocks * 512}", file(lines(rows())))["hit_rate"] == pytest.approx(
        hits / 9
    )


def test_the_curve_ends_at_the_size_that_holds_everything(plan, file):
    path = file(lines(rows()))
    assert plan("capacity", path)["curve"][-1] == {"capacity_tokens": 5 * 512, "hit_rate": 4 / 9}
    assert plan("capacity", path, text=True).splitlines()[-1].endswith("0.444  " + "█" * 40)


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(lines(rows()).encode()),
        "\ufeff" + lines(rows()).replace("\n", "\r\n\r\n"),
        json.dumps(rows(), indent=2),
        lines(reversed(rows())),
    ],
    ids=["gzip", "windows", "list", "unsorted"],
)
def test_a_trace_as_people_save_it(plan, file, saved):
    assert plan("capacity --tokens 2048", file(saved))["hit_rate"] == pytest.approx(3 / 9)


def test_the_block_size_is_inferred_or_asked_for(plan, file):
    assert plan("capacity --tokens 64", file(lines(rows(16))))["hit_rate"] == pytest.approx(3 / 9)
    assert "--block-tokens" in plan("capacity", file(lines(rows(5000))), fails=True)
    assert plan("capacity --tokens 20k --block-tokens 5k", file(lines(rows(5000))))[
        "hit_rate"
    ] == pytest.approx(3 / 9)


def test_bad_input_names_its_cause(plan, file, tmp_path):
    assert "line 5" in plan("capacity", file(lines([*rows(), {"hash_ids": [1]}])), fails=True)
    assert "line 5: cut short" in plan("capacity", file(lines(rows()) + '{"hash_ids": [1'), fails=True)
    assert "no log of prompts" in plan("capacity", file(""), fails=True)
    assert "cannot read" in plan("capacity", tmp_path / "absent", fails=True)


def test_a_log_of_requests(plan, file):
    def exchange(document, question):
        messages = [{"role": "system", "content": document * 4000}, {"role": "user", "content": question}]
        request = {"model": "local", "messages": messages}
        return {
            "url": "/v1/chat/completions",
            "request": request,
            "response": {"usage": {"prompt_tokens": 2000}},
        }

    path = file(lines(exchange(document, str(n)) for n, document in enumerate("abab")))
    assert plan("capacity --tokens 5k", path)["hit_rate"] == pytest.approx(0.5, abs=0.01)
    assert plan("capacity --tokens 2k", path)["hit_rate"] == 0


def test_a_transcript_counts_as_growing_until_it_shrinks():
    lengths = [("a", 1), ("b", 4), ("a", 3), ("a", 2), ("a", 4)]
    prompts = list(_with_transcripts([Blocks(chain, (), (), 1024 * n) for chain, n in lengths]))
    assert replay(prompts).hit_rate == pytest.approx(3 / 14)


@given(st.lists(st.lists(st.integers(1, 4), max_size=6), max_size=30), st.integers(1, 40))
def test_the_cache_stays_within_its_capacity(prompts, capacity):
    cache = BoundedCache(capacity)
    for ids in prompts:
        assert 0 <= cache.serve(Blocks(None, ids, ids, sum(ids))) <= min(sum(ids), capacity)
        assert 0 <= cache.held_tokens <= capacity


def test_the_mooncake_trace(plan, shared):
    curve = plan("capacity", shared / "data/traces/mooncake-conversation.jsonl.gz")["curve"]
    rates = {point["capacity_tokens"]: point["hit_rate"] for point in curve}
    assert rates[5_000_000] == pytest.approx(0.210, abs=0.002)
    assert curve[-1]["hit_rate"] == pytest.approx(0.374, abs=0.001)

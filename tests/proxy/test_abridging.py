"""Leaving out a conversation's middle changes nothing but the time taken."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict

from benchmarks.mock.rig import path_of
from benchmarks.spend import APIS
from benchmarks.traffic import as_older_chat
from reprefix import formats
from reprefix.providers import Rulebook
from reprefix.proxy import abridging
from reprefix.proxy.exchange import Exchange
from reprefix.proxy.patching import Patcher
from reprefix.proxy.upstream import Call
from tests.proxy.strategies import SHAPES
from tests.proxy.support import workloads

RULEBOOK = Rulebook()


def send(patcher, body, now):
    """What goes upstream, the notes, the outline, and whether a middle was left out."""
    raw, path = json.dumps(body).encode(), path_of(body)
    exchange = Exchange(Call("POST", path, CIMultiDict(), raw, "tenant"), now, path, ())
    request = patcher.read(exchange, formats.detect(path), raw, path)
    exchange.call = Call("POST", path, CIMultiDict(), raw, "tenant", request)
    exchange.rules = RULEBOOK.find(request.model)
    draft = patcher.draft(exchange)
    if patch := patcher.patch(exchange, draft, now):
        patcher.placer.confirm(patch.placement, now)
    assert "fault" not in exchange.notes
    sent = patch and (json.dumps(json.loads(patch.call.body)), patch.changes)
    return (sent, draft.chain.outline, draft.chain.finest), draft.abridged.middle is not None


def count_abridged(steps):
    quick, thorough = (Patcher(repair=False, portable=False, abridge=each) for each in (True, False))
    count = 0
    for now, body in steps:
        result, was_abridged = send(quick, body, now)
        assert result == send(thorough, body, now)[0]
        count += was_abridged
    return count


@pytest.mark.parametrize("convert", [*APIS.values(), as_older_chat])
def test_real_shapes_are_abridged(convert):
    made = workloads()
    calls = made.agent(4, interleaved=True, pause_s=100)
    calls += made.chats(1, (15, 15), before=500) + made.chats(1, (15, 15), window=8)
    assert count_abridged((rank * 100.0, convert(call.body)) for rank, call in enumerate(calls)) > 15


def test_an_edit_in_the_middle_is_noticed():
    body = workloads().chats(1, (12, 12))[-1].body
    edited = json.loads(json.dumps(body))
    edited["messages"][5]["content"][0]["cache_control"] = {"type": "ephemeral"}
    assert count_abridged(enumerate([body, body, edited, body | {"system": "Another."}])) == 2


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=40)
@given(data=st.data())
def test_any_conversation_is_patched_alike(shape, data):
    heads, field, items = SHAPES[shape]
    head, history, steps = data.draw(heads), [{"role": "user", "content": "Hello"}], []
    for turn in range(data.draw(st.integers(3, 8))):
        history = history[: data.draw(st.sampled_from([99, 99, 99, 4]))]
        history += data.draw(st.lists(items, min_size=1, max_size=3))
        steps.append((turn * 400.0, head | {field: history}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abridging, "_LEAST_MESSAGES", 1)
        count_abridged(steps)

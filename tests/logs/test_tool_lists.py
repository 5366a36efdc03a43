import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.formats import FORMATS
from reprefix.logs.tool_lists import ToolList, ToolLists, parse

MARKER = {"cache_control": {"type": "ephemeral"}}
TOOLS = st.sampled_from(
    [[], [{"name": "a"}], [{"name": "a"}, {"name": "b", **MARKER}], [{"defer_loading": True}]]
)
BILLING = [{"type": "text", "text": "x-anthropic-billing-header: 1", **MARKER}]


@st.composite
def records(draw):
    """Bodies whose first "tools" key may be a call's argument, and whose markers may fall on a tool."""
    call = {"type": "tool_use", "input": {"tools": draw(TOOLS)}, **MARKER}
    fields = {
        "tools": draw(TOOLS),
        "messages": [{"role": "user", "content": draw(st.sampled_from(["", "Hi", [call]]))}],
        **draw(st.sampled_from([{}, MARKER, {"system": BILLING}])),
    }
    body = dict(draw(st.permutations(list(fields.items()))))
    return draw(st.sampled_from([body, {"request": body}, {"tools": draw(TOOLS), "request": body}, [body]]))


@given(st.lists(records(), max_size=8), st.sampled_from(["anthropic", "chat", "responses"]))
def test_it_changes_no_value_and_no_request(logged, name):
    lists, form = ToolLists(), FORMATS[name]
    for record in logged * 2:
        decoded = lists.decode(json.dumps(record).encode())
        assert json.dumps(decoded) == json.dumps(record)
        if isinstance(record, dict):
            assert parse(form, decoded.get("request", decoded), "") == form.parse(
                record.get("request", record)
            )


def test_a_list_that_comes_again_is_shared_and_a_cut_line_is_still_bad():
    lists, line = ToolLists(), b'{"request":{"tools":[{"name":"a"}],"messages":[]}}'
    _, second, third = (lists.decode(line)["request"]["tools"] for _ in range(3))
    assert type(second) is ToolList and second is third
    with pytest.raises(msgspec.DecodeError):
        lists.decode(line[:-1])
    assert type(parse(FORMATS["chat"], {"tools": third, "messages": []}, "").body["tools"]) is list

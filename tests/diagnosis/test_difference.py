import json

from hypothesis import given
from hypothesis import strategies as st

from reprefix.diagnosis import diagnose
from reprefix.diagnosis.difference import changed_spans, first_difference
from tests.diagnosis.prompts import APIS, Prompt, prose, request

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.text("ab", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("xy", max_size=1), inner, max_size=3),
    max_leaves=6,
)
TEXTS = st.lists(
    st.sampled_from(["", " ", "9:41", "é\n", "{}", prose(1, 5000), prose(2, 700)]), max_size=3
).map("".join)
TURNS = st.tuples(st.sampled_from(["user", "assistant", "result"]), TEXTS)
PROMPTS = st.builds(
    Prompt,
    system=st.lists(TEXTS, max_size=2).map(tuple),
    tools=st.lists(st.sampled_from(Prompt().tools), max_size=3).map(tuple),
    turns=st.lists(TURNS, min_size=1, max_size=4).map(tuple),
)


@given(VALUES, VALUES)
def test_values_differ_if_their_json_does(old, new):
    assert (first_difference(old, new) is None) == (json.dumps(old) == json.dumps(new))


def test_excerpts_start_at_the_same_character():
    found = first_difference({"a": ["x " * 50 + "old" + "y" * 200]}, {"a": ["x " * 50 + "new"]})
    assert (found.path, found.offset) == ("a[0]", 100)
    assert found.after == "…" + "x " * 20 + "new"
    assert found.before == "…" + "x " * 20 + "old" + "y" * 77 + "…"


def test_spans_are_whole_words():
    assert changed_spans("at 09:00:01 sharp", "at 09:00:11 sharp") == ("09:00:01", "09:00:11")


@given(st.sampled_from(list(APIS)), st.lists(PROMPTS, max_size=4))
def test_any_requests_get_a_consistent_diagnosis(api, prompts):
    for index, found in enumerate(diagnose(request(api, prompt) for prompt in prompts)):
        assert found.predicted.prompt == found.prompt_tokens
        if found.miss:
            assert found.miss.earlier < index
            assert 0 < found.miss.lost_tokens <= found.prompt_tokens - found.predicted.read

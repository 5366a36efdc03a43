import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprefix.formats import FORMATS
from reprefix.providers import Cache, Chain, Rulebook
from reprefix.providers.named import NamedCaches
from tests.diagnosis.prompts import APIS, Prompt, prose, request

BOOK = Rulebook()
BASE = Prompt()
SYSTEM, QUESTION = 4, 5  # positions, after four tools
HOUR = 3600


def chain_of(parsed, **options):
    return Chain.of(parsed, BOOK.find(parsed.model) or BOOK.named("self-hosted"), **options)


def chain(prompt=BASE, api="anthropic", **options):
    return chain_of(request(api, prompt), **options)


def claude(*contents, model="claude-sonnet-4-5", **fields):
    roles = ("user", "assistant") * len(contents)
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    body = {
        "model": model,
        "system": BASE.system[0],
        "messages": messages,
        "cache_control": {"type": "ephemeral"},
    }
    return chain_of(FORMATS["anthropic"].parse(body | fields))


def after(first, second, pause_s=10):
    cache = Cache()
    cache.send(first, 0)
    return cache.send(second, pause_s).usage


def test_each_stretch_is_billed_at_its_lifetime():
    prompt, cache = chain(BASE.next_turn()), Cache()
    usage = cache.send(prompt, 0, {SYSTEM: HOUR, QUESTION: 300}).usage
    assert usage.written_long == prompt.tokens[SYSTEM]
    assert usage.written == prompt.tokens[QUESTION] - prompt.tokens[SYSTEM]
    assert usage.fresh == prompt.total - prompt.tokens[QUESTION]
    later = cache.send(prompt, 1000, {SYSTEM: HOUR, QUESTION: 300}).usage
    assert (later.read, later.written, later.written_long) == (usage.written_long, usage.written, 0)


def test_a_hit_renews_from_the_start_of_its_request():
    cache = Cache()
    assert [bool(cache.send(chain(), now).usage.read) for now in (0, 299, 598, 899)] == [
        False,
        True,
        True,
        False,
    ]


def test_a_write_is_readable_once_its_reply_begins():
    cache = Cache()
    cache.send(chain(), 0, readable_after_s=3)
    assert (cache.peek(chain(), 2.9).read, cache.peek(chain(), 3).fresh) == (0, 0)


def test_peeking_changes_nothing():
    cache = Cache()
    cache.peek(chain(), 0)
    assert (len(cache), cache.longest(chain(), 1)) == (0, -1)


def test_a_marker_below_the_minimum_is_ignored():
    usage = Cache().send(chain(), 0, {3: 300}).usage
    assert usage.fresh == usage.prompt and not chain().takes_marker(3)


@pytest.mark.parametrize(
    ("settings", "kept"), [({"tool_choice": {"type": "any"}}, SYSTEM), ({"speed": "fast"}, 3)]
)
def test_a_setting_voids_from_its_section(settings, kept):
    names, changed = chain().names, chain(BASE.but(settings=settings)).names
    assert names[: kept + 1] == changed[: kept + 1] and names[kept + 1] != changed[kept + 1]


def test_an_image_voids_the_messages_and_is_not_counted_by_its_bytes():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * 10**6}}
    plain, shown = claude("Hi"), claude("Hi", "Yes?", [image])
    assert shown.names[0] == plain.names[0] and shown.names[1] != plain.names[1]
    assert shown.total - plain.total < 2000


def test_web_search_voids_the_system_prompt_and_not_the_tools():
    tool, search = {"name": "a", "input_schema": {}}, {"type": "web_search_20250305", "name": "web_search"}
    plain, searching = claude("Hi", tools=[tool]), claude("Hi", tools=[search, tool])
    assert plain.names[0] == searching.names[1] and plain.names[1] != searching.names[2]


def test_a_run_of_tool_calls_is_one_position():
    calls = [{"type": "tool_use", "id": f"c{n}", "name": "find", "input": {}} for n in range(30)]
    results = [{"type": "tool_result", "tool_use_id": f"c{n}", "content": "ok"} for n in range(30)]
    assert after(claude("Hi"), claude("Hi", calls, results)).read > 0


@pytest.mark.parametrize(("model", "hit"), [("claude-sonnet-4-5", False), ("claude-sonnet-4-6", True)])
def test_older_models_drop_thinking_at_the_next_user_turn(model, hit):
    reply = [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "tool_use", "id": "c", "name": "a", "input": {}},
    ]
    turns = ["Hi", reply, [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]]
    assert bool(after(claude(*turns, model=model), claude(*turns, "Done", "Thanks", model=model)).read) == hit


def test_automatic_caches_match_inside_a_block_and_round_down():
    first, second = (chain(BASE.but(system=(BASE.system[0] + prose(n, 4000),)), "gpt-4o") for n in range(2))
    read = after(first, second).read
    assert read % 128 == 0 and 0 <= chain(api="gpt-4o").tokens[SYSTEM] - read <= 256


def test_retention_chooses_the_lifetime():
    def read(**settings):
        prompt = chain(BASE.but(model="gpt-5", settings=settings), "gpt-4o")
        return after(prompt, prompt, pause_s=1000).read

    assert read() > 0 == read(prompt_cache_retention="in_memory")


def test_openai_writes_its_own_breakpoint_and_the_latest_three():
    prompt, cache = chain(BASE.next_turn().next_turn().next_turn(), "gpt-5.6"), Cache()
    cache.send(prompt, 0, dict.fromkeys((4, 5, 7, 9), 1800))
    assert [at for at, name in enumerate(prompt.names) if cache.entry(name)] == [5, 7, 9, 11]


def test_openai_bills_a_longer_write_again():
    prompt, cache = chain(api="gpt-5.6"), Cache()
    cache.send(prompt, 0)
    usage = cache.send(prompt, 10, {SYSTEM: 12 * HOUR}).usage
    assert (usage.written_long, usage.read) == (prompt.tokens[SYSTEM], prompt.total - prompt.tokens[SYSTEM])
    assert cache.send(prompt, 2 * HOUR, {SYSTEM: 12 * HOUR}).usage.read == prompt.tokens[SYSTEM]


def test_scopes_share_nothing():
    assert after(chain(scope="a"), chain(scope="b")).read == 0


def test_portable_names_are_the_same_in_another_process():
    make = "chain(BASE.but(settings={'speed': 'fast'}), scope=('tenant',), portable=True).names"
    code = f"from tests.providers.test_cache import BASE, chain; print({make})"
    runs = {
        subprocess.run(
            [sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}, capture_output=True, check=True
        ).stdout
        for seed in "12"
    }
    assert len(runs) == 1


def test_the_cache_is_bounded():
    cache = Cache(max_entries=20)
    for n in range(100):
        cache.send(chain(BASE.asking(n)), n)
    assert len(cache) <= 20 and cache.peek(chain(), 100).read > 0


def test_named_caches_pay_rent_to_their_end():
    named, rules = NamedCaches(), BOOK.find("gemini-2.5-pro")
    named.create("renewed", 10**6, rules, now=0)
    named.keep("renewed", HOUR / 2, 1.5 * HOUR)
    named.create("deleted", 10**6, rules, now=0, ttl_s=9 * HOUR)
    named.keep("deleted", HOUR, 0)
    assert named.storage_usd == pytest.approx(3 * 4.5)


CONVERSATION = [BASE, BASE.next_turn(), BASE.next_turn().next_turn(), BASE.asking(1)]
MARKERS = st.dictionaries(st.integers(0, QUESTION), st.sampled_from([300, HOUR, 12 * HOUR]), max_size=4)
STEPS = st.tuples(
    st.sampled_from(CONVERSATION), MARKERS, st.sampled_from([0, 1, 400, 4000]), st.integers(3000, 6000)
)


@given(st.sampled_from(list(APIS)), st.lists(STEPS, max_size=6))
def test_every_token_is_billed_once(api, steps):
    cache, now = Cache(), 0
    for prompt, markers, pause_s, total in steps:
        now += pause_s
        usage = cache.send(chain(prompt, api, prompt_tokens=total), now, markers).usage
        assert usage.prompt == total
        assert min(usage.fresh, usage.read, usage.written or 0, usage.written_long or 0) >= 0

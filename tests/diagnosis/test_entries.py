"""Misses of a prefix that was the same: time, markers, settings and routing."""

import pytest
from msgspec.structs import replace

from reprefix.diagnosis import diagnose
from reprefix.providers import Rulebook
from tests.diagnosis.prompts import APIS, Prompt, prose, request

BASE = Prompt()
LONG = BASE.next_turn(2000).next_turn(2000)


def last_miss(api, prompts, times=None, rules=None):
    return diagnose([request(api, prompt) for prompt in prompts], times=times, rules=rules)[-1].miss


def cause(*arguments, **options):
    miss = last_miss(*arguments, **options)
    return miss and miss.cause


@pytest.mark.parametrize(
    ("api", "lifetime_s"),
    [
        ("anthropic", 300),
        ("bedrock", 300),
        ("gpt-4o", 300),
        ("gpt-5.6", 1800),
        ("gemini", 300),
        ("deepseek", 7200),
    ],
)
def test_a_pause_past_the_lifetime(api, lifetime_s):
    prompts = [BASE, BASE.next_turn()]
    assert cause(api, prompts, [0, lifetime_s - 1]) is None
    miss = last_miss(api, prompts, [0, lifetime_s + 1])
    assert (miss.cause, miss.pause_s, miss.path) == ("expired", lifetime_s + 1, None)


@pytest.mark.parametrize("api", APIS)
def test_a_burst_on_a_cold_prefix(api):
    prompts = [BASE.asking(n) for n in range(3)]
    assert cause(api, prompts, [0, 0.1, 0.2]) == "concurrent_write"
    assert cause(api, prompts, [0, 0.4, 0.6]) is None


@pytest.mark.parametrize("api", ["anthropic", "bedrock"])
def test_no_marker(api):
    unmarked = BASE.but(marked=())
    assert cause(api, [unmarked]) is None
    assert cause(api, [unmarked, unmarked.next_turn()]) == "no_breakpoint"


def test_explicit_mode_without_a_breakpoint():
    unmarked = BASE.but(marked=(), settings={"prompt_cache_options": {"mode": "explicit"}})
    assert cause("gpt-5.6", [unmarked, unmarked.next_turn()]) == "no_breakpoint"


@pytest.mark.parametrize("api", ["anthropic", "bedrock", "gpt-5.6"])
def test_a_marker_only_on_the_question(api):
    assert cause(api, [BASE.asking(n).but(marked=("last",)) for n in range(2)]) == "breakpoint_misplaced"


def test_history_left_unmarked_is_a_fault_once_it_is_long():
    short, long = BASE.but(marked=("system",)), LONG.but(marked=("system",))
    assert cause("anthropic", [short, short.next_turn()]) is None
    assert cause("anthropic", [long, long.next_turn()]) == "breakpoint_misplaced"


@pytest.mark.parametrize(("api", "turns"), [("anthropic", 10), ("bedrock", 10), ("gpt-5.6", 21)])
def test_a_turn_that_outruns_the_lookback(api, turns):
    prompt = LONG
    for _ in range(turns - 1):
        prompt = prompt.next_turn(20)
    assert cause(api, [LONG, prompt]) is None
    assert cause(api, [LONG, prompt.next_turn(20)]) == "lookback_exceeded"


@pytest.mark.parametrize("api", ["anthropic", "bedrock", "gpt-4o", "gpt-5.6", "gemini"])
def test_too_short(api):
    short = Prompt((prose("short", 3000),), ())
    assert cause(api, [short, short.asking(1)]) == "below_minimum"


def test_a_tiny_prompt_is_no_fault():
    tiny = Prompt(("Be brief.",), (), marked=())
    assert cause("gpt-4o", [tiny, tiny.asking(1)]) is None


@pytest.mark.parametrize(
    ("api", "settings", "path"),
    [
        ("anthropic", {"tool_choice": {"type": "any"}}, "tool_choice"),
        ("anthropic", {"thinking": {"type": "enabled", "budget_tokens": 2000}}, "thinking"),
        ("anthropic", {"speed": "fast"}, "speed"),
        ("anthropic", {"output_config": {"effort": "low"}}, "output_config.effort"),
        ("gpt-4o", {"parallel_tool_calls": False}, "parallel_tool_calls"),
        ("gpt-4o", {"response_format": {"type": "json_object"}}, "response_format"),
        ("gpt-5.6", {"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ("gpt-5.6", {"text": {"verbosity": "low"}}, "text.verbosity"),
    ],
)
def test_a_setting_that_is_part_of_the_prefix(api, settings, path):
    changed = LONG.next_turn().but(settings=settings)
    miss = last_miss(api, [LONG, changed])
    assert (miss.cause, miss.path) == ("setting_changed", path)
    assert cause(api, [LONG, changed, LONG.next_turn().next_turn()]) is None


@pytest.mark.parametrize(
    ("api", "settings"),
    [
        ("anthropic", {"temperature": 0, "tool_choice": {"type": "auto"}, "metadata": {"user_id": "7"}}),
        ("gpt-4o", {"tool_choice": "none", "parallel_tool_calls": True}),
        ("gemini", {"generationConfig": {"temperature": 1}}),
    ],
)
def test_a_setting_that_is_not(api, settings):
    assert cause(api, [LONG, LONG.next_turn().but(settings=settings)]) is None


@pytest.mark.parametrize(
    ("api", "model"), [("anthropic", "claude-opus-4-8"), ("gpt-4o", "gpt-4.1"), ("gemini", "gemini-2.5-pro")]
)
def test_another_model(api, model):
    miss = last_miss(api, [BASE, BASE.next_turn().but(model=model)])
    assert (miss.cause, miss.path, miss.after) == ("model_changed", "model", model)


@pytest.mark.parametrize(
    ("api", "name"),
    [("gpt-4o", "prompt_cache_key"), ("gpt-5.6", "prompt_cache_key"), ("self-hosted", "cache_salt")],
)
def test_another_cache_key(api, name):
    assert cause(api, [BASE.asking(key).but(settings={name: key}) for key in "ab"]) == "routed_elsewhere"


def test_a_bounded_cache():
    rules = replace(Rulebook().named("self-hosted"), capacity_tokens=10_000)
    others = [Prompt((prose(n, 12_000),), ()) for n in range(3)]
    assert cause("self-hosted", [BASE, others[0], BASE.asking(1)], rules=rules) is None
    assert cause("self-hosted", [BASE, *others, BASE.asking(1)], rules=rules) == "evicted"


def test_an_edit_long_after_the_last_use_lost_nothing():
    prompts = [BASE.but(tools=(), system=(f"Now 9:4{n}\n{BASE.system[0]}",)) for n in range(2)]
    assert cause("anthropic", prompts, [0, 86400]) is None


@pytest.mark.parametrize(("added", "short_by"), [(300, 2050), (9000, 0)])
def test_gemini_4_reads_a_turn_late_and_that_is_no_fault(added, short_by):
    first = Prompt((prose("long", 40_000),), model="gemini-4-flash")
    before, after = diagnose(request("gemini", prompt) for prompt in (first, first.next_turn(added)))
    assert after.predicted.read == pytest.approx(before.prompt_tokens - short_by, abs=128)
    assert after.miss is None

import os

import anthropic
import openai
import pytest
from google import genai

from reprefix.errors import InvalidInputError
from reprefix.testing import CacheAssertionError, assert_hit_rate, assert_stable_prefix, record
from tests.prompt.material import POLICY, SCHEMA

MARKER = {"cache_control": {"type": "ephemeral"}}


def request(question, system=POLICY, marker=MARKER, **fields):
    return {
        "model": "claude-sonnet-4-6",
        "max_tokens": 10,
        "system": [{"type": "text", "text": system, **marker}],
        "messages": [{"role": "user", "content": question}],
        **fields,
    }


def failure(check, *args, **options):
    with pytest.raises(CacheAssertionError) as raised:
        check(*args, **options)
    assert isinstance(raised.value, AssertionError)
    return str(raised.value)


def test_a_healthy_run_passes():
    requests = [request(question) for question in ("Why?", "How?", "When?")]
    assert_stable_prefix(requests)
    assert 0.99 < assert_hit_rate(requests, 0.9) < 1


@pytest.mark.parametrize("policy", [POLICY, "Be brief."], ids=["long", "short"])
def test_a_failure_gives_the_cause_path_and_diff(policy):
    requests = [request("Why?", f"It is 10:0{n}. {policy}") for n in range(2)]
    for message in (failure(assert_stable_prefix, requests), failure(assert_hit_rate, requests, 0.5)):
        assert "volatile_text" in message
        assert "request 2 against request 1, at system[0].text, character 10" in message
        assert "- 'It is 10:00." in message
        assert "+ 'It is 10:01." in message


def test_reordered_tools_settings_and_history():
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("weigh", "book")]
    assert "tools_reordered" in failure(
        assert_stable_prefix, [request("?", tools=t) for t in (tools, tools[::-1])]
    )
    assert "setting_changed" in failure(assert_stable_prefix, [request("?"), request("?", speed="fast")])
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}. " * 200} for n in range(9)]
    sliding = [request("", messages=turns[:7]), request("", messages=turns[2:])]
    assert "history_rewritten" in failure(assert_stable_prefix, sliding)


def test_the_named_models_rules_apply():
    unmarked = [request(question, marker={}) for question in "ab"]
    assert_stable_prefix(unmarked)
    assert "no_breakpoint" in failure(assert_hit_rate, unmarked, 0.5)
    assert_hit_rate(unmarked, 0.9, model="self-hosted")
    short = [request(question, POLICY[:8000]) for question in "ab"]
    assert_hit_rate(short, 0.9)
    assert "below_minimum" in failure(assert_hit_rate, short, 0.9, model="claude-haiku-4-5")
    assert "expired" in failure(assert_hit_rate, short, 0.9, seconds_apart=400)


def test_a_low_rate_without_a_fault_says_so():
    requests = [request(f"{n} " * 20_000) for n in range(2)]
    assert "Nothing avoidable" in failure(assert_hit_rate, requests, 0.9)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], 0.5), "at least two requests"),
        (([request("?")] * 2, 90), "between 0 and 1"),
        (([request("?", model="cluade")] * 2, 0.5), "no caching rules"),
        (([{"model": "m"}] * 2, 0.5), "has no messages"),
        ((["text"] * 2, 0.5), "a request is a dict"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(arguments, words):
    with pytest.raises(InvalidInputError, match=words):
        assert_hit_rate(*arguments)


def test_geminis_arguments_in_the_sdks_own_types():
    def arguments(system):
        config = genai.types.GenerateContentConfig(system_instruction=system)
        return {"model": "gemini-2.5-flash", "contents": "Why?", "config": config}

    assert_hit_rate([arguments(POLICY)] * 2, 0.9)
    assert "whitespace" in failure(assert_stable_prefix, [arguments(POLICY), arguments(" " + POLICY)])


def test_clients_made_inside_the_block_need_no_key_or_address(monkeypatch):
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    before = dict(os.environ)
    with record(replies=["One.", "Two.", "Three."]) as sent:
        with anthropic.Anthropic() as client:
            assert str(client.base_url).startswith(sent.url)
            with client.messages.stream(**request("Why?")) as stream:
                assert stream.get_final_text() == "One."
        with openai.OpenAI() as client:
            assert str(client.base_url).startswith(sent.url)
            assert client.responses.create(model="gpt-5", input="Why?").output_text == "Two."
        with genai.Client() as client:
            assert client._api_client._http_options.base_url.startswith(sent.url)
            assert client.models.generate_content(model="gemini-2.5-pro", contents="Why?").text == "Three."
    assert [each.model for each in sent] == ["claude-sonnet-4-6", "gpt-5", "gemini-2.5-pro"]
    assert dict(os.environ) == before


async def test_an_existing_client_is_redirected_and_gets_the_providers_400():
    async with anthropic.AsyncAnthropic(api_key="key", base_url="http://127.0.0.1:1") as client:
        with record(client) as sent:
            await client.messages.create(**request("Why?"))
            with pytest.raises(anthropic.BadRequestError, match="maximum of 4"):
                await client.messages.create(**request([{"type": "text", "text": "?", **MARKER}] * 4))
        assert client.base_url.port == 1
    assert sent.bodies == [request("Why?")]

import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.running import CITY, MODEL, QUESTION, RULES, chat, new_key

WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "The weather", "parameters": CITY, "strict": True},
}


class Place(BaseModel):
    city: str
    population: int
    sights: list[str]


@pytest.fixture
def client(server, key):
    with server.openai(key) as client:
        yield client


def test_a_stream_equals_the_plain_reply_and_hits_its_cache(client):
    request = chat(max_tokens=20)
    plain = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert "Paris" in plain.choices[0].message.content == "".join(pieces)
    assert plain.choices[0].finish_reason == streamed.choices[0].finish_reason == "stop"
    assert plain.usage.prompt_tokens_details.cached_tokens == 0
    assert streamed.usage.prompt_tokens_details.cached_tokens == plain.usage.prompt_tokens - 1


def test_the_same_key_hits_and_another_misses(server, key):
    assert server.reused(RULES, key) == 0
    assert server.reused(RULES, key, question="And of Spain?") > 40
    assert server.reused(RULES, new_key()) == 0


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key"])
def test_a_salt_divides_a_keys_cache(server, key, field):
    assert [server.reused(RULES, key, **{field: salt}) > 0 for salt in "aba"] == [False, False, True]
    assert server.reused(RULES, key) == 0


def test_retention_and_breakpoints_write(client):
    whole = client.chat.completions.create(**chat("Be kind.", prompt_cache_retention="24h")).usage
    assert whole.prompt_tokens_details.cache_write_tokens == whole.prompt_tokens
    marked = [{"type": "text", "text": RULES, "prompt_cache_breakpoint": {"mode": "explicit"}}]
    part = client.chat.completions.create(**chat(marked), prompt_cache_options={"mode": "explicit"}).usage
    assert 40 < part.prompt_tokens_details.cache_write_tokens < part.prompt_tokens - 10


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_reuses_all_before_the_result(client, streamed):
    def ask(**options):
        options |= {"model": MODEL, "messages": messages, "tools": [WEATHER], "temperature": 0}
        if not streamed:
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = ask(tool_choice="required")
    [call] = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    messages += [first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = ask(tool_choice="none", stop=".")
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_structured_output(client, temperature):
    request = chat(question="Describe a city.", max_tokens=160, temperature=temperature, seed=1)
    assert client.chat.completions.parse(**request, response_format=Place).choices[0].message.parsed.city


def test_json_mode(client):
    request = chat(question="A person, as JSON.", max_tokens=120, response_format={"type": "json_object"})
    assert isinstance(json.loads(client.chat.completions.create(**request).choices[0].message.content), dict)


def test_samples_logprobs_and_stops(client):
    options = {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 4, "temperature": 1, "seed": 3}
    reply = client.chat.completions.create(**chat(**options), extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, [choice.index for choice in reply.choices]) == (8, [0, 1])
    for choice in reply.choices:
        assert [len(token.top_logprobs) for token in choice.logprobs.content] == [2] * 4
    stopped = client.chat.completions.create(**chat(max_tokens=20, stop=["Paris"])).choices[0]
    assert stopped.message.content == "The capital of France is "


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_texts_and_token_ids(client):
    prompts = ["The capital of France is", "One, two, three,"]
    reply = client.completions.create(model=MODEL, prompt=prompts, max_tokens=2, temperature=0, n=2)
    assert [choice.text.split()[0].strip(",.") for choice in reply.choices] == ["Paris"] * 2 + ["four"] * 2
    chunks = client.completions.create(
        model=MODEL, prompt=prompts[0], max_tokens=2, temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert client.completions.create(model=MODEL, prompt=[504, 3575], max_tokens=1).usage.prompt_tokens == 2


def test_models(client):
    assert [model.id for model in client.models.list()] == [MODEL]
    assert client.models.retrieve("smollm2-135m-instruct").id == client.models.retrieve(MODEL).id == MODEL


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"model": "gpt-6"}, openai.NotFoundError, MODEL),
        ({"temperature": 3}, openai.BadRequestError, "temperature"),
        ({"question": QUESTION * 2000}, openai.BadRequestError, "prompt is too long"),
        ({"question": QUESTION * 50_000, "stream": True}, openai.BadRequestError, "characters"),
        (
            {"web_search_options": {"search_context_size": "low"}},
            openai.BadRequestError,
            "web_search_options",
        ),
        (
            {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
            openai.BadRequestError,
            "thinking",
        ),
        ({"tools": [{"type": "function", "function": {"name": "a\nb"}}]}, openai.BadRequestError, "letters"),
        (
            {"tools": [{"type": "function", "function": {"name": "a", "parameters": {"type": "array"}}}]},
            openai.BadRequestError,
            "of type object",
        ),
        ({"logit_bias": {"999999": 1}}, openai.BadRequestError, "token ids"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
            openai.BadRequestError,
            "colour",
        ),
    ],
)
def test_errors(client, fields, error, cause):
    with pytest.raises(error, match=cause):
        client.chat.completions.create(**chat(**fields))

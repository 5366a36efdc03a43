import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.running import CITY, MODEL, QUESTION, RULES, new_key

ASK = {"model": MODEL, "instructions": RULES, "input": QUESTION, "temperature": 0, "max_output_tokens": 20}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}


class Capital(BaseModel):
    city: str


@pytest.fixture
def client(server, key):
    with server.openai(key) as client:
        yield client


def test_plain_streamed_and_counted(client):
    plain = client.responses.create(**ASK)
    with client.responses.stream(**ASK) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response()
    assert "Paris" in plain.output_text == streamed.output_text == "".join(pieces)
    counted = client.responses.input_tokens.count(model=MODEL, instructions=RULES, input=QUESTION)
    assert (
        counted.input_tokens
        == plain.usage.input_tokens
        == streamed.usage.input_tokens_details.cached_tokens + 1
    )


def test_prewarming_writes_for_one_key(server, client):
    warmed = client.responses.create(**ASK, prompt_cache_options={"prewarm": True, "ttl": "12h"})
    assert (warmed.output, warmed.usage.output_tokens) == ([], 0)
    assert warmed.usage.input_tokens_details.cache_write_tokens == warmed.usage.input_tokens
    assert client.responses.create(**ASK).usage.input_tokens_details.cached_tokens > 40
    with server.openai(new_key()) as other:
        assert other.responses.create(**ASK).usage.input_tokens_details.cached_tokens == 0


def test_a_tool_loop_goes_on_from_a_stored_response(client):
    options = {"model": MODEL, "tools": [WEATHER], "temperature": 0}
    with client.responses.stream(
        **options, input="What is the weather in Paris?", tool_choice="required"
    ) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = client.responses.create(
        **options, input=[result], previous_response_id=first.id, tool_choice="none", max_output_tokens=8
    )
    assert second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_structured_output(client):
    assert client.responses.parse(**ASK | {"max_output_tokens": 40}, text_format=Capital).output_parsed.city


def test_a_stored_response_is_its_tenants_alone(server, client):
    stored = client.responses.create(**ASK)
    unstored = client.responses.create(**ASK, store=False)
    with server.openai(new_key()) as other:
        for reach in (other.responses.retrieve, other.responses.delete):
            with pytest.raises(openai.NotFoundError):
                reach(stored.id)
        with pytest.raises(openai.NotFoundError):
            other.responses.create(**ASK, previous_response_id=stored.id)
    assert client.responses.retrieve(stored.id).output_text == stored.output_text
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(stored.id, stream=True)
    client.responses.delete(stored.id)
    for gone in (stored, unstored):
        with pytest.raises(openai.NotFoundError):
            client.responses.create(**ASK, previous_response_id=gone.id)


def test_a_hosted_tool_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="web_search"):
        client.responses.create(**ASK, tools=[{"type": "web_search"}])

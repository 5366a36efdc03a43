import anthropic
import pytest
from pydantic import BaseModel

from tests.server.running import CITY, MODEL, QUESTION, RULES, new_key

GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}
WEATHER = {"name": "get_weather", "description": "The weather", "input_schema": CITY}


class Capital(BaseModel):
    city: str


def marked(text, ttl="5m"):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": ttl}}


def ask(content=QUESTION, **fields):
    return GREEDY | {"messages": [{"role": "user", "content": content}], "max_tokens": 1} | fields


def split(usage):
    return usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens


@pytest.fixture
def client(server, key):
    with server.anthropic(key) as client:
        yield client


def test_plain_and_streamed(client):
    plain = client.messages.create(**ask(max_tokens=20))
    with client.messages.stream(**ask(max_tokens=20)) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert "Paris" in plain.content[0].text == text
    assert plain.stop_reason == streamed.stop_reason == "end_turn"
    assert split(streamed.usage) == (plain.usage.input_tokens - 1, 0, 1)


def test_a_marked_prefix_is_written_then_read_by_its_key_alone(server, client):
    request = ask(system=[marked(RULES)])
    read, written, plain = split(client.messages.create(**request).usage)
    counted = client.messages.count_tokens(
        model=MODEL, system=request["system"], messages=request["messages"]
    )
    assert (read, written + plain) == (0, counted.input_tokens)
    assert written > 40
    again = client.messages.create(**ask("Hello", system=[marked(RULES)])).usage
    assert again.cache_read_input_tokens >= written
    assert again.cache_creation_input_tokens == 0
    with server.anthropic(new_key()) as other:
        assert split(other.messages.create(**request).usage) == (0, written, plain)


def test_writes_are_split_by_lifetime(client):
    usage = client.messages.create(
        **ask(system=[marked(RULES, "1h")], cache_control={"type": "ephemeral"})
    ).usage
    short, long = (
        usage.cache_creation.ephemeral_5m_input_tokens,
        usage.cache_creation.ephemeral_1h_input_tokens,
    )
    assert 5 < short < 20 < long
    assert short + long == usage.cache_creation_input_tokens


def test_no_tokens_only_warms(client):
    warmed = client.messages.create(**ask(system=[marked(RULES)], max_tokens=0))
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert client.messages.create(**ask(system=RULES)).usage.input_tokens == 1


def test_a_changing_billing_line_does_not_break_reuse(client):
    systems = [
        [{"type": "text", "text": f"x-anthropic-billing-header: cch={n};"}, marked(RULES)] for n in "12"
    ]
    assert [client.messages.create(**ask(system=system)).usage.input_tokens for system in systems][1] == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(client, streamed):
    def send(request):
        if not streamed:
            return client.messages.create(**request)
        with client.messages.stream(**request) as stream:
            return stream.get_final_message()

    request = ask("What is the weather in Paris?", tools=[WEATHER], max_tokens=100)
    first = send(request | {"tool_choice": {"type": "tool", "name": "get_weather"}})
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    request["messages"] += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = send(request | {"tool_choice": {"type": "none"}, "max_tokens": 8})
    assert second.content[0].text
    assert second.usage.cache_read_input_tokens >= sum(split(first.usage)) + first.usage.output_tokens - 1


def test_the_sdks_tool_runner_goes_on_without_a_thread(client):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather"""
        asked.append(city)
        return "Rain"

    asked = []
    request = ask("What is the weather in Paris?", max_tokens=40, tool_choice={"type": "any"})
    first, second = client.beta.messages.tool_runner(**request, tools=[get_weather], max_iterations=2)
    assert asked[0] == first.content[0].input["city"]
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens


def test_a_call_cut_short_is_said_to_be(client):
    reply = client.messages.create(**ask(tools=[WEATHER], tool_choice={"type": "any"}, max_tokens=19))
    assert reply.stop_reason == "max_tokens"


def test_structured_output(client):
    assert client.messages.parse(**ask(max_tokens=40), output_format=Capital).parsed_output.city


def test_a_prefill_is_continued_up_to_a_stop(client):
    request = ask("Count to ten.", max_tokens=10, stop_sequences=["five"])
    request["messages"].append({"role": "assistant", "content": "One, two, three,"})
    reply = client.messages.create(**request)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " four, ",
        "stop_sequence",
        "five",
    )


def test_models(client):
    assert [model.id for model in client.models.list()] == [MODEL]


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"system": [marked("a")] * 5}, anthropic.BadRequestError, "A maximum of 4 blocks"),
        ({"system": [marked("a"), marked("b", "1h")]}, anthropic.BadRequestError, "must not come after"),
        ({"system": RULES * 300}, anthropic.BadRequestError, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, anthropic.BadRequestError, "bash_20250124"),
        ({"model": "claude"}, anthropic.NotFoundError, "not_found_error"),
    ],
)
def test_errors(client, fields, error, cause):
    with pytest.raises(error, match=cause):
        client.messages.create(**ask(**fields))

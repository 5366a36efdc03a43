"""Replies, held against the official SDKs' strict types and stream helpers."""

import json

import anthropic
import httpx2
import openai
import pytest
from google.genai import types as gemini

from reprefix.chat.generation import Reasoning, Text
from reprefix.chat.reply import Began, CallBegan, Delta, Ended, Scored
from reprefix.chat.usage import Usage
from reprefix.formats import Meter
from reprefix.formats.serving import APIS
from tests.formats.bodies import ARGUMENTS, URLS, body

INPUT = Usage(fresh=5, read=100, written=10, written_long=20)
SCORE = Scored(7, b"\xc3", -0.5, (Scored(8, b"x", float("-inf")),))
EVENTS = [
    Began(INPUT),
    Delta(0, "reasoning", "Think"),
    Delta(0, "reasoning", "ing"),
    Delta(0, "text", "", (SCORE,)),
    Delta(0, "text", "Voilà", (SCORE,)),
    CallBegan(0, "weather"),
    Delta(0, "arguments", ARGUMENTS[:4]),
    Delta(0, "arguments", ARGUMENTS[4:]),
    CallBegan(0, "now"),
    Ended(0, "end", 12, reasoning_tokens=2),
]
CUT = [Began(INPUT), CallBegan(0, "weather"), Delta(0, "arguments", '{"ci'), Ended(0, "length", 3)]
LEGACY = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # as the SDK marks completions
STREAM_URL = "/v1beta/models/m:streamGenerateContent"


def spell(name, document, events, url=None, failure=None):
    api, url = APIS[name], url or URLS[name]
    reply = api.reply(api.read(document, url), document, url, 1_790_000_000.5)
    raw = b"".join(map(reply.add, events))
    return reply, raw + (reply.fail(*failure) if failure else reply.close())


def client(name, events=EVENTS, **options):
    def answer(request):
        reply, raw = spell(name, json.loads(request.content), events, **options)
        return httpx2.Response(200, content=raw, headers={"content-type": reply.content_type})

    sdk = anthropic.Anthropic if name == "anthropic" else openai.OpenAI
    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    return sdk(api_key="k", base_url="http://127.0.0.1", http_client=http, _strict_response_validation=True)


def data(raw):
    return [json.loads(line[6:]) for line in raw.splitlines() if line.startswith(b"data: {")]


def test_anthropic():
    messages = client("anthropic").messages
    with messages.stream(**body("anthropic")) as stream:
        assert "".join(stream.text_stream) == "Voilà"
        streamed = stream.get_final_message()
    for message in (messages.create(**body("anthropic")), streamed):
        thinking, words, call, bare_call = message.content
        assert (thinking.thinking, words.text, message.stop_reason) == ("Thinking", "Voilà", "tool_use")
        assert (call.name, call.input, bare_call.input) == ("weather", {"city": "Oslo"}, {})
        assert thinking.signature and call.id != bare_call.id
        assert (message.usage.cache_creation.ephemeral_1h_input_tokens, message.usage.output_tokens) == (
            20,
            12,
        )


def test_anthropic_names_the_stop_string_and_warms_with_no_content():
    stopped = client("anthropic", [Began(INPUT), Ended(0, "stop", 1, "END")]).messages.create(
        **body("anthropic")
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    warm = client("anthropic", [Began(INPUT), Ended(0, "length", 0)]).messages.create(**body("anthropic"))
    assert (warm.content, warm.stop_reason) == ([], "max_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_omits_thinking_on_request(stream):
    given = body("anthropic", stream=stream, thinking={"type": "adaptive", "display": "omitted"})
    _, raw = spell("anthropic", given, EVENTS)
    assert b"signature" in raw
    assert b"Think" not in raw


def test_chat():
    completions, given = client("chat").chat.completions, body("chat", tools=openai.omit)
    with completions.stream(**given, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for completion in (completions.create(**given), streamed):
        [choice] = completion.choices
        assert (choice.message.content, choice.message.reasoning_content) == ("Voilà", "Thinking")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert (calls, choice.finish_reason) == ([("weather", ARGUMENTS), ("now", "{}")], "tool_calls")
        assert [(each.bytes, each.top_logprobs[0].logprob) for each in choice.logprobs.content] == [
            ([195], -9999)
        ] * 2
        assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (135, 147)


def test_chat_streams_usage_only_on_request():
    _, raw = spell("chat", body("chat", stream=True), EVENTS)
    assert b'"usage"' not in raw
    assert raw.endswith(b"data: [DONE]\n\n")


@LEGACY
def test_completions_number_their_choices_across_prompts():
    events = [Began(INPUT), Began(INPUT), Delta(1, "text", "B"), Delta(0, "text", "A")]
    events += [Ended(1, "length", 1), Ended(0, "stop", 1)]
    completion = client("completions", events).completions.create(model="m", prompt=["a", "b"], echo=True)
    assert [(each.text, each.finish_reason) for each in completion.choices] == [
        ("aA", "stop"),
        ("bB", "length"),
    ]
    assert completion.usage.prompt_tokens == 270


@LEGACY
def test_completions_give_logprobs_with_offsets():
    events = [Began(INPUT), *[Delta(0, "text", "ab", (Scored(1, b"ab", -1.0),))] * 2, Ended(0, "end", 2)]
    plain = client("completions", events).completions.create(model="m", prompt="a", logprobs=0)
    assert (plain.choices[0].logprobs.tokens, plain.choices[0].logprobs.text_offset) == (["ab", "ab"], [0, 2])
    _, raw = spell("completions", body("completions", logprobs=0, stream=True), events)
    assert [chunk["choices"][0]["logprobs"]["text_offset"] for chunk in data(raw)[:2]] == [[0], [2]]


def test_responses():
    responses = client("responses").responses
    with responses.stream(**body("responses")) as stream:
        numbers = [event.sequence_number for event in stream]
        assert numbers == list(range(len(numbers)))
        streamed = stream.get_final_response()
    for response in (responses.create(**body("responses")), streamed):
        reasoning, _, call, bare_call = response.output
        assert (reasoning.content[0].text, response.output_text, response.status) == (
            "Thinking",
            "Voilà",
            "completed",
        )
        assert (call.name, call.arguments, bare_call.arguments) == ("weather", ARGUMENTS, "{}")
        assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_a_response_comes_back_as_the_turn_that_it_was():
    reply, raw = spell("responses", body("responses"), EVENTS)
    assert APIS["responses"].read(body("responses", input=json.loads(raw)["output"])).turns == (reply.turn,)
    assert reply.turn.parts[:2] == (Reasoning("Thinking"), Text("Voilà"))


@pytest.mark.parametrize("url", [URLS["gemini"], STREAM_URL, f"{STREAM_URL}?alt=sse"])
@pytest.mark.parametrize("thoughts", [True, False])
def test_gemini(url, thoughts):
    given = body("gemini", generationConfig={"thinkingConfig": {"includeThoughts": thoughts}})
    _, raw = spell("gemini", given, EVENTS, url)
    documents = data(raw) or (json.loads(raw) if url == STREAM_URL else [json.loads(raw)])
    chunks = [gemini.GenerateContentResponse.model_validate(each) for each in documents]
    parts = [part for chunk in chunks for part in chunk.parts]
    assert "".join(part.text or "" for part in parts if not part.thought) == "Voilà"
    assert "".join(part.text for part in parts if part.thought) == "Thinking" * thoughts
    assert [part.function_call.args for part in parts if part.function_call] == [{"city": "Oslo"}, {}]
    usage = chunks[-1].usage_metadata
    assert (usage.prompt_token_count, usage.cached_content_token_count, usage.candidates_token_count) == (
        135,
        100,
        10,
    )
    assert chunks[-1].candidates[0].finish_reason == "STOP"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["anthropic", "chat", "responses"])
def test_our_own_meter_reads_back_the_usage(name, stream):
    options = {"stream_options": {"include_usage": True}} if name == "chat" else {}
    reply, raw = spell(name, body(name, stream=stream, **options), EVENTS)
    (meter := Meter()).feed(raw)
    usage = meter.receipt.usage
    assert (meter.receipt.id, usage.fresh, usage.read, usage.all_written, usage.output) == (
        reply.id,
        5,
        100,
        30,
        12,
    )


def test_a_call_cut_by_the_limit_is_reported_as_cut():
    message = client("anthropic", CUT).messages.create(**body("anthropic"))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})
    assert client("chat", CUT).chat.completions.create(**body("chat")).choices[0].finish_reason == "length"
    response = client("responses", CUT).responses.create(**body("responses"))
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    [candidate] = json.loads(spell("gemini", body("gemini"), CUT)[1])["candidates"]
    assert (candidate["finishReason"], candidate["content"]["parts"]) == ("MAX_TOKENS", [{"text": ""}])


@pytest.mark.parametrize("name", ["anthropic", "chat", "responses"])
def test_a_failure_in_a_stream_raises_in_the_sdk(name):
    sdk = client(name, EVENTS[:5], failure=(503, "the server is stopping"))
    resource = (
        sdk.messages if name == "anthropic" else sdk.chat.completions if name == "chat" else sdk.responses
    )
    with pytest.raises((anthropic.APIError, openai.APIError), match="the server is stopping"):
        list(resource.create(**body(name), stream=True))


def test_error_bodies():
    assert APIS["anthropic"].error(413, "big")["error"] == {"type": "request_too_large", "message": "big"}
    assert APIS["chat"].error(400, "bad", "n")["error"]["param"] == "n"
    assert APIS["gemini"].error(403, "no") == {
        "error": {"code": 403, "message": "no", "status": "PERMISSION_DENIED"}
    }

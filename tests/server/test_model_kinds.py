"""Adapters, images and reasoning, through each SDK, on tiny models with random weights."""

import base64
import json
import shutil

import openai
import pytest
from google.genai import types
from tokenizers import Tokenizer

from reprefix.templates import template
from tests.engine.tiny import picture, save_adapter, save_vision_model
from tests.server.running import CITY, QUESTION, RULES, chat, running
from tests.templates.models import FAMILIES


def test_an_adapter_is_a_model_with_a_cache_of_its_own(tiny, tmp_path, key):
    def ask(model):
        reply = client.chat.completions.create(**chat(model=model, logprobs=True))
        return reply.usage.prompt_tokens_details.cached_tokens > 0, reply.choices[0].logprobs.content[
            0
        ].logprob

    adapters = {
        name: str(save_adapter(tmp_path / name, tiny, seed)) for seed, name in enumerate(("law", "Art"))
    }
    with (
        running(tiny, adapters=adapters) as server,
        server.openai(key) as client,
        server.gemini(key) as gemini,
    ):
        assert [model.id for model in client.models.list()] == [str(tiny), "law", "Art"]
        hits, scores = zip(*map(ask, ("tiny", "law", "Art", "art")), strict=True)
        assert hits == (False, False, False, True)
        assert len(set(scores[:3])) == 3
        cache = gemini.caches.create(model="law", config={"contents": RULES})
        config = {"cached_content": cache.name, "max_output_tokens": 1}
        usage = gemini.models.generate_content(model="law", contents=QUESTION, config=config).usage_metadata
        assert usage.cached_content_token_count == cache.usage_metadata.total_token_count
        with pytest.raises(Exception, match="was made for the model law"):
            gemini.models.generate_content(model="tiny", contents=QUESTION, config=config)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with running(save_vision_model(tmp_path_factory.mktemp("models") / "eye")) as server:
        yield server


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def look_in_chat(server, key, *urls):
    content = [
        *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        {"type": "text", "text": RULES},
    ]
    with server.openai(key) as client:
        messages = [{"role": "user", "content": content}]
        return client.chat.completions.create(model="eye", messages=messages, max_tokens=1).usage


def by_chat(server, key, image):
    usage = look_in_chat(server, key, data_url(image))
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def by_responses(server, key, image):
    content = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": RULES}]
    request = {"model": "eye", "input": [{"role": "user", "content": content}]}
    with server.openai(key) as client:
        usage = client.responses.create(**request, max_output_tokens=1).usage
        return client.responses.input_tokens.count(
            **request
        ).input_tokens, usage.input_tokens_details.cached_tokens


def anthropic_request(image, **marker):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    content = [{"type": "image", "source": source, **marker}, {"type": "text", "text": RULES}]
    return {"model": "eye", "messages": [{"role": "user", "content": content}]}


def by_anthropic(server, key, image):
    with server.anthropic(key) as client:
        usage = client.messages.create(**anthropic_request(image), max_tokens=1).usage
        return client.messages.count_tokens(
            **anthropic_request(image)
        ).input_tokens, usage.cache_read_input_tokens


def by_gemini(server, key, image):
    request = {"model": "eye", "contents": [types.Part.from_bytes(data=image, mime_type="image/png"), RULES]}
    with server.gemini(key) as client:
        usage = client.models.generate_content(**request, config={"max_output_tokens": 1}).usage_metadata
        return client.models.count_tokens(**request).total_tokens, usage.cached_content_token_count or 0


@pytest.mark.parametrize("look", [by_chat, by_responses, by_anthropic, by_gemini])
def test_the_same_image_hits_without_the_encoder_and_another_misses(seeing, key, look):
    tokens, _ = by_chat(seeing, key, picture(0))
    tiles = seeing.metric("reprefix_image_tiles_encoded_total")
    assert look(seeing, key, picture(0)) == (tokens, tokens - 1)
    assert seeing.metric("reprefix_image_tiles_encoded_total") == tiles
    assert look(seeing, key, picture(1))[1] < 10
    assert seeing.metric("reprefix_image_tiles_encoded_total") > tiles


def test_a_marker_on_an_image_keeps_all_its_tokens(seeing, key):
    with seeing.anthropic(key) as client:
        request = anthropic_request(picture(), cache_control={"type": "ephemeral"})
        usage = client.messages.create(**request, max_tokens=0).usage
    assert usage.input_tokens == len(f"{RULES}.assistant:") < usage.cache_creation_input_tokens


def test_a_named_cache_holds_an_image(seeing, key):
    with seeing.gemini(key) as client:
        image = types.Part.from_bytes(data=picture(), mime_type="image/png")
        cache = client.caches.create(model="eye", config={"contents": [image]})
        config = {"cached_content": cache.name, "max_output_tokens": 1}
        usage = client.models.generate_content(model="eye", contents="<image>?", config=config).usage_metadata
    assert usage.cached_content_token_count == cache.usage_metadata.total_token_count > 100


def test_an_image_is_never_fetched(seeing, key):
    answered = seeing.metric("reprefix_requests_total")
    with pytest.raises(openai.BadRequestError, match="fetching an image"):
        look_in_chat(seeing, key, f"{seeing.url}/picture.png")
    assert seeing.metric("reprefix_requests_total") == answered + 1


@pytest.mark.parametrize(
    ("images", "cause"),
    [([b"no picture"], "image"), ([picture()] * 101, "100 images"), ([bytes(50_001)], "up to")],
    ids=["unreadable", "many", "large"],
)
def test_bad_images_are_refused(seeing, key, monkeypatch, images, cause):
    monkeypatch.setattr(template, "MAX_IMAGE_BYTES", 50_000)
    with pytest.raises(openai.BadRequestError, match=cause):
        look_in_chat(seeing, key, *map(data_url, images))


@pytest.fixture(scope="module")
def thinking(tiny, tmp_path_factory):
    """Its template opens each reply with a thought, and has a form of its own for tools."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("models") / "sage")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(FAMILIES["always thinking"].replace("<|im_end|>", "<|end|>"))
    with running(folder) as server:
        yield server


def test_anthropic_gets_a_thought_within_its_budget_and_then_a_valid_call(thinking, key):
    with (
        thinking.anthropic(key) as client,
        client.messages.stream(
            model="sage",
            messages=[{"role": "user", "content": QUESTION}],
            max_tokens=4000,
            thinking={"type": "enabled", "budget_tokens": 8},
            tools=[{"name": "visit", "input_schema": CITY | {"properties": {"city": {"enum": ["Oslo"]}}}}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
            extra_body={"temperature": 0},
        ) as stream,
    ):
        thought, call = stream.get_final_message().content
    assert 0 < len(thought.thinking) <= 8
    assert (call.name, call.input) == ("visit", {"city": "Oslo"})


def test_gemini_gets_a_thought_and_then_valid_json(thinking, key):
    config = {
        "temperature": 0,
        "thinking_config": {"thinking_budget": 8, "include_thoughts": True},
        "response_mime_type": "application/json",
        "response_json_schema": {"type": "boolean"},
    }
    with thinking.gemini(key) as client:
        reply = client.models.generate_content(model="sage", contents=QUESTION, config=config)
    thought, answer = reply.candidates[0].content.parts
    assert (thought.thought, type(json.loads(answer.text))) == (True, bool)
    assert 0 < reply.usage_metadata.thoughts_token_count <= 8


def test_openai_gets_reasoning_in_its_own_fields(thinking, key):
    with thinking.openai(key) as client:
        message = client.chat.completions.create(**chat(model="sage", max_tokens=6)).choices[0].message
        request = {"instructions": RULES, "input": QUESTION, "temperature": 0, "max_output_tokens": 6}
        with client.responses.stream(model="sage", **request) as stream:
            events = list(stream)
    pieces = [event.delta for event in events if event.type == "response.reasoning_text.delta"]
    [item] = events[-1].response.output
    assert item.content[0].text == "".join(pieces) == message.reasoning_content != message.content == ""

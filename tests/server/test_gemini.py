import pytest
from google.genai import errors, types
from pydantic import BaseModel

from tests.server.running import CITY, MODEL, QUESTION, RULES, eventually, new_key

SHORT = {"temperature": 0, "max_output_tokens": 20}
WEATHER = {"function_declarations": [{"name": "get_weather", "parameters_json_schema": CITY}]}


class Capital(BaseModel):
    city: str
    large: bool | None


def ask(contents=QUESTION, **config):
    return {"model": MODEL, "contents": contents, "config": SHORT | config}


def calling(mode):
    return {"tools": [WEATHER], "tool_config": {"function_calling_config": {"mode": mode}}}


@pytest.fixture
def client(server, key):
    with server.gemini(key) as client:
        yield client


def test_plain_streamed_and_counted(server, client):
    plain = client.models.generate_content(**ask())
    chunks = list(client.models.generate_content_stream(**ask()))
    assert "Paris" in plain.text == "".join(chunk.text or "" for chunk in chunks)
    counted = client.models.count_tokens(model=MODEL, contents=QUESTION).total_tokens
    assert counted == plain.usage_metadata.prompt_token_count
    assert chunks[-1].usage_metadata.cached_content_token_count == counted - 1
    with server.gemini(new_key()) as other:
        assert not other.models.generate_content(**ask()).usage_metadata.cached_content_token_count


def test_a_tool_loop(client):
    conversation = client.chats.create(model=MODEL)
    config = calling("ANY") | {"temperature": 0}
    chunks = list(conversation.send_message_stream("What is the weather in Paris?", config))
    [call] = [call for chunk in chunks for call in chunk.function_calls or []]
    assert (call.name, call.args) == ("get_weather", {"city": "Paris"})
    result = types.Part.from_function_response(name=call.name, response={"sky": "rain"})
    second = conversation.send_message(result, calling("NONE") | SHORT)
    assert second.text
    assert second.usage_metadata.cached_content_token_count >= chunks[-1].usage_metadata.total_token_count - 1


def test_structured_output(client):
    request = ask(response_mime_type="application/json", response_schema=Capital, max_output_tokens=50)
    assert client.models.generate_content(**request).parsed.city


def test_a_named_cache_stands_for_its_content(server, client):
    leased = server.metric("reprefix_pages_leased")
    content = {"system_instruction": "Be brief.", "contents": [RULES]}
    cache = client.caches.create(model=MODEL, config=content | {"display_name": "rules", "ttl": "300s"})
    assert (cache.display_name, (cache.expire_time - cache.create_time).total_seconds()) == ("rules", 300)
    assert server.metric("reprefix_pages_leased") > leased
    named = client.models.generate_content(**ask(cached_content=cache.name))
    assert named.usage_metadata.cached_content_token_count == cache.usage_metadata.total_token_count > 40
    whole = client.models.generate_content(**ask([RULES, QUESTION], system_instruction="Be brief."))
    assert whole.usage_metadata.cached_content_token_count == named.usage_metadata.prompt_token_count - 1
    with pytest.raises(errors.ClientError, match="INVALID_ARGUMENT"):
        client.models.generate_content(**ask(cached_content=cache.name, system_instruction="No."))
    client.caches.delete(name=cache.name)
    eventually(lambda: server.metric("reprefix_pages_leased") <= leased)
    with pytest.raises(errors.ClientError, match=r"403 PERMISSION_DENIED.*CachedContent not found"):
        client.models.generate_content(**ask(cached_content=cache.name))


def test_a_named_cache_holds_tools(client):
    cache = client.caches.create(model=MODEL, config=calling("ANY"))
    reply = client.models.generate_content(**ask(cached_content=cache.name, max_output_tokens=60))
    assert reply.function_calls[0].name == "get_weather"
    assert reply.usage_metadata.cached_content_token_count == cache.usage_metadata.total_token_count


def test_named_caches_are_listed_in_pages_updated_and_expire(server, client, monkeypatch):
    names = [
        client.caches.create(model=MODEL, config={"contents": "Hi", "ttl": "60s"}).name for _ in range(5)
    ]
    pager = client.caches.list(config={"page_size": 2})
    assert len(pager.page) == 2
    assert [cache.name for cache in pager] == names
    updated = client.caches.update(name=names[1], config={"ttl": "600s"})
    assert client.caches.get(name=names[1]) == updated
    monkeypatch.setattr(server.clock, "ahead_s", 61)
    assert [cache.name for cache in client.caches.list()] == [names[1]]


def test_no_other_key_reaches_a_named_cache(server, client):
    name = client.caches.create(model=MODEL, config={"contents": "A secret"}).name
    with server.gemini(new_key()) as other:
        assert list(other.caches.list()) == []
        for reach in (
            lambda: other.caches.get(name=name),
            lambda: other.caches.update(name=name, config={"ttl": "1s"}),
            lambda: other.caches.delete(name=name),
            lambda: other.models.generate_content(**ask(cached_content=name)),
        ):
            with pytest.raises(errors.ClientError, match="403"):
                reach()
    assert client.caches.get(name=name).name == name


def test_models_and_errors(client):
    assert [model.name for model in client.models.list()] == [client.models.get(model=MODEL).name]
    with pytest.raises(errors.ClientError, match="404 NOT_FOUND"):
        client.models.generate_content(**ask() | {"model": "gemini-4"})
    with pytest.raises(errors.ClientError, match="googleSearch"):
        client.models.generate_content(**ask(tools=[{"google_search": {}}]))

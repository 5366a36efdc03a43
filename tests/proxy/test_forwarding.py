import asyncio
import gzip
import json

import anthropic
import openai
import pytest
from aiohttp import WSServerHandshakeError, web
from google import genai
from yarl import URL

from benchmarks.mock.rig import proxied
from benchmarks.traffic import GPT
from reprefix.errors import InvalidInputError
from reprefix.proxy.upstream import ANTHROPIC, GEMINI, OPENAI, parse_base_url, vendor_of
from tests.proxy.support import USAGE, ask, prose, scripted


async def test_any_path_passes_with_its_method_query_headers_and_body():
    async def answer(request):
        headers = [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("location", "/elsewhere")]
        return web.Response(status=307, body=b"\x00\xff", headers=headers)

    target, body = "/v1/files/a%2Fb?x=%20&x=2", bytes(range(256)) * 2000
    headers = {"authorization": "Bearer k", "anthropic-beta": "a,b", "connection": "x-hop", "x-hop": "1"}
    async with scripted(answer) as rig:
        for _ in range(2):
            url = URL(rig.url + target, encoded=True)
            async with rig.session.put(url, data=body, headers=headers, allow_redirects=False) as reply:
                assert (reply.status, await reply.read()) == (307, b"\x00\xff")
                assert reply.headers.getall("set-cookie") == ["a=1", "b=2"]
    seen = rig.seen[1]
    assert (seen.method, seen.target, seen.raw) == ("PUT", target, body)
    assert (seen.headers["authorization"], seen.headers["anthropic-beta"]) == ("Bearer k", "a,b")
    assert "x-hop" not in seen.headers and "cookie" not in seen.headers


@pytest.mark.parametrize(
    "raw",
    [
        json.dumps(ask() | {"model": "some-other-model"}, indent=1).encode(),
        json.dumps(ask() | {"system": "Too short to cache."}, indent=1).encode(),
        json.dumps(ask() | {"messages": "not a list"}).encode(),
        gzip.compress(json.dumps(ask()).encode()),
        b'{"model": "claude-sonnet-4-6", "messages": ' + b"[" * 100_000,
        b"",
    ],
    ids=["no rules", "short", "invalid", "compressed", "deep", "empty"],
)
async def test_what_we_cannot_improve_goes_out_byte_for_byte(raw):
    async with scripted(repair=True) as rig:
        assert (await rig.send(raw))[0] == 200
    assert [seen.raw for seen in rig.seen] == [raw]


async def test_the_override_applies_rules_to_a_model_of_another_name():
    async with scripted(provider="anthropic") as rig:
        await rig.send(ask() | {"model": "house-model"})
    assert "cache_control" in rig.seen[0].body["system"][0]


async def test_a_request_that_continues_stored_state_is_left_alone():
    body = {"model": GPT, "previous_response_id": "resp_1", "input": prose(3000)}
    async with scripted() as rig:
        await rig.send(body, "/v1/responses")
    assert rig.seen[0].body == body


async def test_each_chunk_arrives_before_the_next_is_sent():
    chunks, received = [b": ping\r\n\r\n", b"data: \xe2\x82", b"\xac\n\n"], asyncio.Queue()

    async def answer(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await received.get()
        return response

    async with scripted(answer) as rig, rig.post(ask(stream=True)) as reply:
        for chunk in chunks:
            assert await reply.content.readexactly(len(chunk)) == chunk
            received.put_nowait(None)
        assert await reply.read() == b""


async def test_a_compressed_reply_passes_as_it_is_and_is_still_counted():
    packed = gzip.compress(json.dumps(USAGE).encode())

    async def answer(request):
        return web.Response(body=packed, headers={"content-encoding": "gzip"})

    async with scripted(answer) as rig:
        assert await rig.send(ask(), **{"accept-encoding": "gzip, br, zstd"}) == (200, packed)
    assert rig.seen[0].headers["accept-encoding"] == "gzip"
    assert "of 9 input tokens" in rig.proxy.accounts.summary()


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"origin": "https://site.example"}, 403), ({"upgrade": "websocket", "connection": "upgrade"}, 426)],
)
async def test_refusals_of_our_own_have_the_apis_shape(headers, status):
    async with scripted() as rig, rig.session.get(f"{rig.url}/v1/messages", headers=headers) as reply:
        assert (reply.status, (await reply.json())["type"], rig.seen) == (status, "error", [])


@pytest.mark.parametrize(
    ("target", "headers", "vendor"),
    [
        ("/v1/messages", {"authorization": "Bearer token"}, ANTHROPIC),
        ("/v1/models", {"anthropic-version": "2023-06-01"}, ANTHROPIC),
        ("/v1/chat/completions", {"authorization": "Bearer sk-ant-1"}, ANTHROPIC),
        ("/v1/models", {"authorization": "Bearer sk-1"}, OPENAI),
        ("/v1/responses", {}, OPENAI),
        ("/v1/models?key=AIza1", {}, GEMINI),
        ("/v1/models", {"x-goog-api-key": "1"}, GEMINI),
        ("/v1beta/openai/chat/completions", {"authorization": "Bearer 1"}, GEMINI),
        ("/v1/models/gemini-3-flash:streamGenerateContent?alt=sse", {}, GEMINI),
    ],
)
def test_a_key_goes_only_to_its_own_vendor(target, headers, vendor):
    assert vendor_of(target, headers) == vendor


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://host", "http://user:secret@host", "http://h?key=secret"]
)
def test_a_bad_upstream_is_refused_without_being_quoted(url):
    with pytest.raises(InvalidInputError, match="an upstream is a URL") as refusal:
        parse_base_url(url)
    assert "secret" not in str(refusal.value)


async def test_anthropics_sdk_gets_hits_by_changing_its_base_url():
    async with proxied() as rig, anthropic.AsyncAnthropic(base_url=rig.url, api_key="key") as client:
        first = await client.messages.create(**ask("One?"))
        async with client.messages.stream(**ask("Two?")) as stream:
            second = await stream.get_final_message()
    assert first.usage.cache_read_input_tokens == 0
    assert (second.usage.cache_read_input_tokens, second.content[0].text) == (3000, "ok")


async def test_openais_sdk_gets_hits_by_changing_its_base_url():
    async with proxied() as rig, openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key="key") as client:
        for question in ("One?", "Two?"):
            messages = [{"role": "developer", "content": prose(3000)}, {"role": "user", "content": question}]
            reply = await client.responses.create(model=GPT, input=messages)
    assert reply.usage.input_tokens_details.cached_tokens == 3000


async def test_googles_sdk_passes_through_and_is_counted():
    async def answer(request):
        usage = {"promptTokenCount": 5000, "cachedContentTokenCount": 4000}
        return web.json_response(
            {"candidates": [{"content": {"parts": [{"text": "ok"}]}}], "usageMetadata": usage}
        )

    def generate(url):
        with genai.Client(api_key="key", http_options={"base_url": url}) as client:
            return client.models.generate_content(model="gemini-2.5-flash", contents="Hello").text

    async with scripted(answer) as rig:
        assert await asyncio.to_thread(generate, rig.url) == "ok"
    assert "80.0% of 5,000" in rig.proxy.accounts.summary()


async def test_a_signed_body_is_not_patched():
    async with scripted() as rig:
        await rig.send(ask(), **{"x-amz-date": "20270104T000000Z"})
    assert rig.seen[0].body == ask()


async def test_a_websocket_passes_with_its_key_protocol_messages_and_close():
    async def answer(request):
        if request.headers["authorization"] != "Bearer key":
            return web.Response(status=401)
        await (socket := web.WebSocketResponse(protocols=["realtime"])).prepare(request)
        await socket.send_str(await socket.receive_str() + request.query["model"])
        await socket.send_bytes(await socket.receive_bytes())
        await socket.close(code=4000, message=b"done")
        return socket

    async with scripted(answer) as rig:
        url, key = f"{rig.url}/v1/realtime?model=m", {"authorization": "Bearer key"}
        async with rig.session.ws_connect(url, headers=key, protocols=["other", "realtime"]) as socket:
            await socket.send_str("é")
            await socket.send_bytes(b"\xff")
            received = [(await socket.receive())[1:] for _ in range(3)]
        assert (socket.protocol, received) == ("realtime", [("ém", ""), (b"\xff", ""), (4000, "done")])
        with pytest.raises(WSServerHandshakeError, match="401"):
            await rig.session.ws_connect(url, headers={"authorization": "Bearer wrong"})


async def test_leaving_a_websocket_closes_the_upstreams():
    closed = asyncio.Event()

    async def answer(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        try:
            await socket.receive()
        finally:
            closed.set()
        return socket

    async with scripted(answer) as rig:
        await rig.session.ws_connect(f"{rig.url}/v1/realtime")
        await rig.session.close()
        await closed.wait()

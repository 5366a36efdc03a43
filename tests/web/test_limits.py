import asyncio
import gzip
import io

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from reprefix.errors import InvalidInputError, ReprefixError
from reprefix.web.limits import MAX_DEPTH, MAX_PUNCTUATION, decode_document, patiently, read_body
from reprefix.web.running import listen, serving
from reprefix.web.statuses import RefusedError, status_of


@pytest.fixture
def cut_off():
    return asyncio.Event()


@pytest.fixture
async def url(cut_off):
    async def measure(request):
        try:
            return web.Response(text=str(len(await read_body(request, max_bytes=1000, patience_s=0.2))))
        except ReprefixError as error:
            return web.Response(status=status_of(error))

    async def flood(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await patiently(request, response.write(bytes(2**20)), patience_s=0.2)
        except ConnectionResetError:
            cut_off.set()
        return response

    app = web.Application()
    app.add_routes([web.post("/", measure), web.get("/", flood)])
    async with serving(app, listen("127.0.0.1", 0)) as address:
        yield address


async def status(url, data, **headers):
    async with aiohttp.ClientSession() as session, session.post(url, data=data, headers=headers) as response:
        return response.status


async def send(url, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
    writer.write(data)
    return reader, writer


async def test_size_is_limited_however_the_body_comes(url):
    async def chunks():
        yield bytes(600)
        yield bytes(600)

    assert await status(url, bytes(1000)) == 200
    assert await status(url, io.BytesIO(bytes(1001))) == 413
    assert await status(url, chunks()) == 413
    assert await status(url, gzip.compress(bytes(100_000)), **{"content-encoding": "gzip"}) == 413
    assert await status(url, b"not gzip", **{"content-encoding": "gzip"}) == 400


async def test_a_stalled_body_is_refused(url):
    reader, writer = await send(url, b"POST / HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_a_stalled_reader_is_cut_off(url, cut_off):
    _, writer = await send(url, b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
    await cut_off.wait()
    writer.close()


async def test_malformed_http_is_not_quoted_in_the_log(url, caplog):
    reader, writer = await send(url, b"POST / HTTP/1.1\r\nhost: x\r\nx-api-key: sk-secret\x00\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()
    assert "sk-secret" not in caplog.text


def test_a_busy_port_is_named():
    with listen("127.0.0.1", 0) as taken, pytest.raises(InvalidInputError, match="is in use"):
        listen("127.0.0.1", taken.getsockname()[1])


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def test_depth_is_limited():
    assert decode_document(nested(MAX_DEPTH))
    for depth in (MAX_DEPTH + 1, 200_000):
        with pytest.raises(InvalidInputError, match="nested"):
            decode_document(nested(depth))


def test_the_number_of_values_is_limited():
    with pytest.raises(RefusedError):
        decode_document(b'{"a":[' + b"[]," * (MAX_PUNCTUATION // 2) + b"0]}")


def test_a_byte_order_mark_is_skipped():
    assert decode_document(b'\xef\xbb\xbf{"a": 1}') == {"a": 1}


@given(st.binary() | st.text('{}[]",:\\ud80e19').map(str.encode))
def test_any_body_is_an_object_or_our_error(body):
    try:
        assert isinstance(decode_document(body), dict)
    except InvalidInputError as error:
        assert str(error)


def test_objects_and_lists_are_counted_across_levels():
    body = b'{"a": [{}, {"b": [1, 2, 3]}]}'
    assert decode_document(body, max_containers=5)
    with pytest.raises(RefusedError, match="more than 4 objects"):
        decode_document(body, max_containers=4)

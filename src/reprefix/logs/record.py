"""The line that `--log` appends for each exchange, and its writer."""

import logging
import os
import stat
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from reprefix.errors import InvalidInputError

VERSION = 1
TEMPLATE_HEADER = "x-reprefix-template"
REDACTED = "[redacted]"

_HARMLESS_PARAMETERS = {"alt", "api-version", "beta", "pageSize", "pageToken", "updateMask"}
_SECRET_FIELDS = {"api_key", "authorization", "authorization_token", "data_sources", "headers"}
_HOLDERS_OF_SECRETS = ("tools", "mcp_servers", "mcpServers", "streamableHttpTransport")
_SHORTEST_SECRET = 16  # a shorter key is a placeholder such as "none", which prompts also say


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One exchange. Later versions only add fields, so a reader ignores those that it does not know."""

    reprefix: int  # VERSION
    time: datetime  # when the request arrived
    method: str = "POST"
    url: str
    request: Any  # the client's document, or null if it was not JSON
    status: int  # 499 if the client left before the reply ended
    response: Any  # a document; for a stream, null or its plain form
    sse: str | None
    beta: str | None = None  # the anthropic-beta header
    ttft_s: float | None = None
    duration_s: float | None = None
    tenant: str | None = None
    template: str | None = None  # the label in TEMPLATE_HEADER
    proxy: dict[str, Any] | None = None  # what the proxy changed or decided


class Log:
    """Appends each record with one write, so that a crash tears at most the last line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failing = False
        try:
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            self._torn = self._adopt()
        except OSError as error:
            raise InvalidInputError(f"cannot write the log {path}: {error.strerror}") from error

    def write(self, record: Record, secrets: Iterable[str] = ()) -> None:
        """`secrets` are the caller's keys, which an error may quote. A full disk fails no request."""
        line = b"\n" * self._torn + _encode(record, secrets) + b"\n"
        try:
            self._torn = os.write(self._file, line) < len(line)
            self._failing = False
        except OSError as error:
            if not self._failing:
                logging.getLogger(__name__).error("cannot write the log %s: %s", self._path, error.strerror)
            self._failing = True

    def close(self) -> None:
        os.close(self._file)

    def _adopt(self) -> bool:
        """Make an existing file private, and say whether its last line is torn."""
        status = os.fstat(self._file)
        if not stat.S_ISREG(status.st_mode):
            return False
        self._path.chmod(0o600)
        os.lseek(self._file, max(0, status.st_size - 1), os.SEEK_SET)
        return os.read(self._file, 1) not in (b"", b"\n")


def _encode(record: Record, secrets: Iterable[str]) -> bytes:
    public = msgspec.structs.replace(
        record,
        url=_public_url(record.url),
        request=_without_secrets(record.request),
        response=_without_secrets(record.response),
        beta=record.beta and _valid_text(record.beta),
        template=record.template and _valid_text(record.template)[:200],
    )
    line = msgspec.json.encode(public)
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            line = line.replace(msgspec.json.encode(_valid_text(secret))[1:-1], REDACTED.encode())
    return line


def _public_url(url: str) -> str:
    parts = urlsplit(_valid_text(url))
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] in _HARMLESS_PARAMETERS])
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()


def _without_secrets(node: Any) -> Any:
    """Requests carry credentials of their own, for remote tools and gateways."""
    if isinstance(node, list):
        return [_without_secrets(item) for item in node]
    if not isinstance(node, dict):
        return node
    hidden = {name: REDACTED for name in _SECRET_FIELDS if node.get(name)}
    return (
        node | hidden | {name: _without_secrets(node[name]) for name in _HOLDERS_OF_SECRETS if name in node}
    )


def _valid_text(text: str) -> str:
    """A header's stray bytes arrive as lone surrogates, which JSON cannot hold."""
    return text.encode(errors="replace").decode()

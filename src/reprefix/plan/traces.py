"""Prompts for a replay, from a Mooncake-form trace or from any log that the audit reads."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Annotated

import msgspec

from reprefix.errors import InvalidInputError
from reprefix.formats.documents import dig
from reprefix.logs.entry import Entry
from reprefix.logs.files import STDIN, Value, open_log, values
from reprefix.logs.reading import Logs
from reprefix.plan.capacity import Blocks
from reprefix.providers import Chain, Rulebook, Rules

_USUAL_BLOCKS = (512, 16, 32, 64, 128, 256, 1024, 2048)
_TRANSCRIPT_BLOCK = 1024  # few enough blocks that a month of transcripts fits in memory
_MAX_PROMPT_TOKENS = 100_000_000
_UNREADABLE = (OSError, EOFError, UnicodeError, zlib.error, InvalidInputError)


class TraceRow(msgspec.Struct, gc=False):
    hash_ids: tuple[int | str, ...]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=_MAX_PROMPT_TOKENS)]
    output_length: int = 0
    timestamp: float = 0.0

    def blocks(self, block_tokens: int) -> Blocks:
        return Blocks(None, self.hash_ids, [block_tokens] * len(self.hash_ids), self.input_length)


def read_prompts(path: str, block_tokens: int | None = None) -> tuple[list[Blocks], list[str]]:
    """The prompts in order of time, and notes on what was assumed or not read."""
    if not _is_trace(path):
        return _read_log(path)
    rows = read_trace(path)
    block_tokens = block_tokens or _block_tokens(rows)
    return [row.blocks(block_tokens) for row in rows], [f"Blocks of {block_tokens} tokens."]


def read_trace(path: str) -> list[TraceRow]:
    try:
        return sorted(map(_row, _values(path)), key=lambda row: row.timestamp)
    except _UNREADABLE as error:
        raise InvalidInputError(f"cannot read the trace {path}: {error}") from error


def _values(path: str) -> Iterator[Value]:
    with open_log(path) as (content, _):
        yield from values(content)


def _is_trace(path: str) -> bool:
    if path != STDIN and Path(path).is_file():
        with suppress(*_UNREADABLE):  # the reader of logs says why
            return any(dig(found.value, "hash_ids") is not None for found in islice(_values(path), 5))
    return False


def _row(found: Value) -> TraceRow:
    try:
        if isinstance(found.value, InvalidInputError):
            raise found.value
        return msgspec.convert(found.value, TraceRow, strict=False)
    except ValueError as error:
        raise InvalidInputError(f"line {found.line}: {error}") from error


def _block_tokens(rows: Sequence[TraceRow]) -> int:
    """A trace does not state its block size, but only one fits its lengths."""
    for size in _USUAL_BLOCKS:
        if all(abs(row.input_length - size * len(row.hash_ids)) < size for row in rows):
            return size
    raise InvalidInputError("no usual block size fits this trace's lengths and ids: give --block-tokens")


def _read_log(path: str) -> tuple[list[Blocks], list[str]]:
    with Logs([path]) as logs:
        found = logs.collect(partial(_condense, Rulebook().named("self-hosted")))
    prompts = list(_with_transcripts(found))
    if not prompts:
        causes = "".join(f"\n{problem}" for problem in logs.tally.problems[:3])
        trace = "is no Mooncake-form trace" if Path(path).is_file() else "is no file, as a trace must be"
        raise InvalidInputError(f"{path} {trace}, and no log of prompts either{causes}")
    notes = list(logs.tally.problems)
    if unread := logs.tally.bad + len(found) - len(prompts):
        notes.append(f"Left out: {unread:,} records that are unreadable or show no prompt.")
    if any(prompt.tokens and not prompt.ids for prompt in found):
        notes.append("This log has no prompts: each conversation counts as growing, and as sharing nothing.")
    return prompts, notes


def _condense(rules: Rules, entry: Entry) -> Blocks:
    """Without its request, an entry has only its conversation and its length."""
    logged = entry.usage.prompt if entry.usage else 0
    if entry.request is None:
        return Blocks(
            (entry.model, entry.chain), (), (), min(logged, _MAX_PROMPT_TOKENS) if entry.chain else 0
        )
    chain = Chain.of(entry.request, rules, entry.tenant, logged or None)
    names, lengths = chain.finest
    return Blocks(None, names, [end - start for start, end in pairwise((0, *lengths))], chain.total)


def _with_transcripts(prompts: Sequence[Blocks]) -> Iterator[Blocks]:
    """Give ids to prompts that have only a length. A conversation that shrinks was rewritten."""
    latest: dict[object, tuple[int, int]] = {}
    for index, prompt in enumerate(prompts):
        if prompt.ids:
            yield prompt
        elif prompt.tokens:
            version, length = latest.get(prompt.namespace, (index, 0))
            version = index if prompt.tokens < length else version
            latest[prompt.namespace] = (version, prompt.tokens)
            count = round(prompt.tokens / _TRANSCRIPT_BLOCK)
            yield Blocks(version, range(count), [_TRANSCRIPT_BLOCK] * count, prompt.tokens)

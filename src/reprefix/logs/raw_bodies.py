"""Claude Code's raw bodies: a file for each request and another, with an unrelated name, for its response."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from reprefix.chat.request import Document
from reprefix.errors import InvalidInputError
from reprefix.formats import read_receipt
from reprefix.formats.documents import dig
from reprefix.logs.entry import Outcome
from reprefix.logs.exchanges import call
from reprefix.logs.fields import document, label
from reprefix.logs.files import open_log, values

REQUEST, RESPONSE = ".request.json", ".response.json"

_MODEL = re.compile(rb'"model":\s*"(.*?)(?:-\d{8})?"')


def pair_files(files: Collection[str]) -> dict[str, str]:
    """The response file of each request file, by the folder's index where there is one, else by time."""
    folders: dict[Path, dict[str, str]] = defaultdict(dict)
    for file in files:
        if file.endswith((REQUEST, RESPONSE)):
            folders[Path(file).parent][Path(file).name] = file
    pairs: dict[str, str] = {}
    for folder, by_name in folders.items():
        for line in _objects(folder / "index.jsonl"):
            request, response = (Path(label(line.get(key))).name for key in ("request_file", "response_file"))
            if request in by_name and response in by_name:
                pairs[by_name.pop(request)] = by_name.pop(response, "")
        pairs |= _by_time(by_name.values())
    return pairs


def _by_time(files: Collection[str]) -> dict[str, str]:
    """A response answers the latest open request to its model. Earlier open ones have failed, as a rule."""
    pairs = {}
    waiting: dict[bytes | None, list[str]] = defaultdict(list)
    for file in sorted(files, key=lambda file: (Path(file).stat().st_mtime, file.endswith(RESPONSE))):
        try:
            with Path(file).open("rb") as stream:
                model = _MODEL.search(stream.read(4096))
        except OSError:
            continue  # reading it names the cause
        open_requests = waiting[model and model[1]]
        if file.endswith(REQUEST):
            open_requests.append(file)
        elif open_requests:
            pairs[open_requests.pop()] = file
    return pairs


def _objects(path: Path) -> Iterator[Document]:
    try:
        with open_log(str(path)) as (content, _):
            yield from (document(value.value) for value in values(content))
    except (InvalidInputError, OSError, UnicodeError):
        return


def raw_body(body: Document, file: str, response_file: str | None) -> Outcome:
    receipt = read_receipt(next(_objects(Path(response_file)), {}) if response_file else {})
    # A request that continues a stored thread holds only its newest messages.
    whole = dig(body, "thread", "type") != "continue"
    outcome = call("claude-code-bodies", "/v1/messages", body if whole else {}, receipt)
    if isinstance(outcome, str):
        return outcome
    return replace(
        outcome,
        start=Path(file).stat().st_mtime,
        call_id=receipt.id or "",
        chain=label(document(dig(body, "metadata", "user_id")).get("session_id")),
    )

"""Names the kind of change that made one request's content leave another's."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from reprefix.chat.request import Segment, json_path
from reprefix.diagnosis.causes import Cause
from reprefix.diagnosis.difference import Difference, as_text, changed_spans, first_difference, sentences

_VOLATILE = re.compile(
    r"""\d{1,2}:\d\d | \d{4}[-/.]\d\d?[-/.]\d | \d\d?[-/.]\d\d?[-/.]\d{2}   # times and dates
    | \d{6} | (?=[a-z_-]*\d)(?=[\d_-]*[a-z])[\w-]{8} | \w@\w  # ids and addresses
    | \b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b""",
    re.IGNORECASE | re.VERBOSE,
)
_PERSONAL_FIELD = re.compile(
    r"""(?: (?:user|customer|name|id|session|trace|request|nonce)["']?\s*[:=>,]
    | helping|assisting|(?:talking|speaking|chatting)\ (?:to|with)|name\ is ) [\s"']* [^\s.]{0,40} $""",
    re.IGNORECASE | re.VERBOSE,
)
_DATE_IN_WORDS = re.compile(
    r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?,? (?:\d\d?\w*,? )?\d{4}", re.IGNORECASE
)
_WORDS = re.compile(r"\w+")
_SHORT_SPAN, _NAME_WORDS, _PASSAGE = 120, 4, 30


class Circumstances(msgspec.Struct, frozen=True):
    """What the rest of the log says about the two requests."""

    continues: bool  # they are turns of one conversation
    steady: bool  # one of the two versions is sent by other requests too
    recurring: bool  # the earlier request had itself left another at this very place


class Change(msgspec.Struct, frozen=True):
    cause: Cause
    difference: Difference
    detail: str = ""
    remedy: str = ""


def describe(old: Sequence[Segment], new: Sequence[Segment], at: int, circumstances: Circumstances) -> Change:
    """Both requests have a segment `at`, and it is the first in which they differ."""
    was, now = old[at], new[at]
    difference = _difference(was, now)
    if was.identity == now.identity:
        detail = "This model drops earlier thinking blocks at each new user turn."
        return Change("history_rewritten", difference, detail, "Use a model that keeps thinking blocks.")
    if "tools" in (was.section, now.section) and (change := _tool_list_change(old, new, at)):
        return change
    if cause := _reserialized(was, now, difference):
        return Change(cause, difference)
    if now.section == "tools":
        return Change("tools_changed", difference, f"The definition of {_tool_name(now.value)} was edited.")
    if _swapped(old, new, at):
        return Change("content_reordered", difference)
    in_history = was.section == now.section == "messages" and any(
        segment.role == "assistant" for segments in (old, new) for segment in segments[at:]
    )
    if in_history and (circumstances.continues or any(segment.role == "assistant" for segment in new[:at])):
        dropped = any(segment.identity == now.identity for segment in old[at:])
        detail = "Turns were dropped here." if dropped else "This turn was edited, replaced or summarized."
        return Change("history_rewritten", difference, detail)
    return Change(_text_cause(was, now, at, difference, circumstances), difference)


def content_text(segment: Segment) -> str:
    text = segment.text
    return as_text(segment.value) if text is None else text


def _difference(was: Segment, now: Segment) -> Difference:
    if was.text is not None and now.text is not None:
        inside = () if isinstance(now.value, str) else ("text",)
        found = first_difference(was.text, now.text, (*now.location, *inside))
    else:
        found = first_difference(was.value, now.value, now.location)
    return found or Difference(
        now.path, None, f"{was.role}: {content_text(was)}", f"{now.role}: {content_text(now)}"
    )


def _reserialized(was: Segment, now: Segment, difference: Difference) -> Cause | None:
    """Whether the same content is only spelled differently."""
    if was.role != now.role:
        return None
    if was.value == now.value:
        return "key_order" if difference.offset is None else None
    if difference.offset is None:
        return None
    old, new = changed_spans(difference.old, difference.new)
    if "".join(old.split()) == "".join(new.split()):
        return "whitespace"
    old_json, new_json = _embedded_json(difference.old), _embedded_json(difference.new)
    if new_json is not None and old_json == new_json:
        return "key_order" if first_difference(old_json, new_json) else "whitespace"
    return None


def _embedded_json(text: str) -> Any:
    """The JSON that a text is, or holds between its outermost brackets, with the words around it."""
    for opening, closing in ("{}", "[]"):
        start, end = text.find(opening), text.rfind(closing) + 1
        if 0 <= start < end:
            try:
                return [text[:start].split(), msgspec.json.decode(text[start:end]), text[end:].split()]
            except (msgspec.DecodeError, RecursionError):
                continue
    return None


def _tool_list_change(old: Sequence[Segment], new: Sequence[Segment], at: int) -> Change | None:
    had, has = ([_tool_name(s.value) for s in segments if s.section == "tools"] for segments in (old, new))
    if had == has:
        return None
    tool = new[at] if new[at].section == "tools" else old[at]
    difference = Difference(json_path(tool.location), None, ", ".join(had), ", ".join(has))
    if sorted(had) == sorted(has):
        return Change("tools_reordered", difference, f"{has[at]} stands where {had[at]} stood.")
    changes = {"Added": Counter(has) - Counter(had), "Dropped": Counter(had) - Counter(has)}
    detail = " ".join(f"{verb}: {_listed(list(names))}." for verb, names in changes.items() if names)
    return Change("tools_changed", difference, detail)


def _tool_name(tool: Any) -> str:
    if not isinstance(tool, dict):
        return "a tool"
    named = (part for part in (tool, *tool.values()) if isinstance(part, dict) and "name" in part)
    return str(next(named, {}).get("name") or tool.get("type") or "a tool")[:80]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _swapped(old: Sequence[Segment], new: Sequence[Segment], at: int) -> bool:
    """Whether each request holds, further on, what the other has here."""
    return all(
        any(segment.value == here[at].value for segment in there[at + 1 :])
        for here, there in ((old, new), (new, old))
    )


def _text_cause(was: Segment, now: Segment, at: int, difference: Difference, known: Circumstances) -> Cause:
    old, new = changed_spans(content_text(was), content_text(now))
    if cause := _rearranged(old, new):
        return cause
    edits = _edits(old, new)
    around = difference.after if difference.offset is not None else ""
    if edits and all(_looks_volatile(*edit, around) for edit in edits):
        return "volatile_text"
    if (
        edits
        and not known.continues
        and all(map(_looks_like_a_name, (word for edit in edits for word in edit)))
    ):
        return "volatile_text"
    if len(edits) == 1 and _fills_a_personal_field(*edits[0], difference):
        return "volatile_text"
    if known.steady:
        return "content_changed"
    if known.recurring or now.section == "messages":
        return "volatile_text"
    # Two samples only. New text that opens another conversation was most likely retrieved for it.
    opens = (difference.offset or 0) < _SHORT_SPAN < min(len(old), len(new))
    return "volatile_text" if opens and not edits and not known.continues else "content_changed"


def _rearranged(old: str, new: str) -> Cause | None:
    """Whether the changed spans hold the same things in another order."""
    if len(old) == len(new) > _PASSAGE / 2 and sorted(_WORDS.findall(old)) == sorted(_WORDS.findall(new)):
        keyed = '":' in new or "':" in new
        if keyed and len(new) < 10 * _SHORT_SPAN:
            return "key_order"
        if len(new) > _PASSAGE:
            return "content_reordered"
    had, has = ([s for s in dict.fromkeys(sentences(text)) if len(s) >= _PASSAGE] for text in (old, new))
    both = set(had) & set(has)
    kept = [sentence for sentence in has if sentence in both]
    moved = kept != [sentence for sentence in had if sentence in both]
    return "content_reordered" if moved and sum(map(len, kept)) >= 0.7 * sum(map(len, has)) else None


def _edits(old: str, new: str) -> list[tuple[str, str]]:
    """The short replacements that turn one span into the other. Empty if it takes more than a few."""
    if max(len(old), len(new)) <= _SHORT_SPAN:
        return [(old, new)]
    had, has = sentences(old), sentences(new)
    changed = [pair for pair in zip(had, has, strict=False) if pair[0] != pair[1]]
    if len(had) != len(has) or len(changed) > 8:
        return []
    edits = [changed_spans(*pair) for pair in changed]
    return edits if all(len(span) <= _SHORT_SPAN for edit in edits for span in edit) else []


def _looks_volatile(old: str, new: str, around: str) -> bool:
    spans = [span for span, other in ((old, new), (new, old)) if span not in other]  # one, if inserted
    if all(map(_VOLATILE.search, spans or [new])):
        return True
    return len(new) < _PASSAGE and any(map(str.isdigit, new)) and bool(_DATE_IN_WORDS.search(around))


def _fills_a_personal_field(old: str, new: str, difference: Difference) -> bool:
    """Whether a few words changed behind a label such as "User:"."""
    if difference.offset is None or max(len(old.split()), len(new.split())) > _NAME_WORDS:
        return False
    return bool(_PERSONAL_FIELD.search(difference.new[max(0, difference.offset - 80) : difference.offset]))


def _looks_like_a_name(span: str) -> bool:
    words = _WORDS.findall(span)
    return 0 < len(words) <= _NAME_WORDS and all(word[0].isupper() for word in words)

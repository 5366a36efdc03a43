"""Where two JSON values first differ, and how much of them is alike."""

import re
from functools import lru_cache
from string import ascii_letters, digits
from typing import Any

import msgspec

from reprefix.chat.request import Location, json_path
from reprefix.prefix import common_length

_CONTEXT, _EXCERPT = 40, 120  # characters ahead of the difference, and in all
_SPACE = re.compile(r"\s")
_WORD_REACH = 80
_IN_KEYS, _LONGEST_KEY = ascii_letters + digits + "_.+/=-", 200


class Difference(msgspec.Struct, frozen=True):
    """`old` and `new` are the two values at the path. Their excerpts start at the same character."""

    path: str
    offset: int | None  # of the first differing character, if both are texts
    old: Any
    new: Any

    @property
    def before(self) -> str:
        return self._excerpt(self.old, self.new)

    @property
    def after(self) -> str:
        return self._excerpt(self.new, self.old)

    def _excerpt(self, value: Any, other: Any) -> str:
        text = as_text(value)
        offset = common_length(text, as_text(other)) if self.offset is None else self.offset
        start = max(0, offset - _CONTEXT)
        end = start + _EXCERPT
        # Start at a word's start: a key that is cut at the front can no longer be told and masked.
        ahead = text[max(0, start - _LONGEST_KEY) : start]
        start -= len(ahead) - len(ahead.rstrip(_IN_KEYS))
        return "…" * (start > 0) + text[start:end] + "…" * (len(text) > end)


def first_difference(old: Any, new: Any, location: Location = ()) -> Difference | None:
    """The first place where the two would be serialized differently. The order of keys counts."""
    if isinstance(old, dict) and isinstance(new, dict):
        for old_key, key in zip(old, new, strict=False):
            if old_key != key:
                break
            if found := first_difference(old[key], new[key], (*location, key)):
                return found
        same = list(old) == list(new)
    elif isinstance(old, list) and isinstance(new, list):
        for index, (old_item, item) in enumerate(zip(old, new, strict=False)):
            if found := first_difference(old_item, item, (*location, index)):
                return found
        same = len(old) == len(new)
    else:
        same = type(old) is type(new) and old == new
    if same:
        return None
    offset = common_length(old, new) if isinstance(old, str) and isinstance(new, str) else None
    return Difference(json_path(location), offset, old, new)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


@lru_cache(maxsize=4)  # one diagnosis asks several times
def changed_spans(old: str, new: str) -> tuple[str, str]:
    """What is left of each text without their common start and end, widened to whole words."""
    head = common_length(old, new)
    tail = _common_end(old[head:], new[head:])
    ahead, behind = new[max(0, head - _WORD_REACH) : head], new[len(new) - tail :][:_WORD_REACH]
    head -= len(_SPACE.split(ahead)[-1])
    tail -= len(_SPACE.split(behind, maxsplit=1)[0])
    return old[head : len(old) - tail], new[head : len(new) - tail]


def _common_end(old: str, new: str) -> int:
    """Texts mostly agree again soon after they part, so try that before reversing them whole."""
    soon = min(len(old), len(new)) - _EXCERPT
    known = soon if soon > 0 and old.endswith(new[-soon:]) else 0
    return known + common_length(old[-known - 1 :: -1], new[-known - 1 :: -1])


def sentences(text: str) -> list[str]:
    lines = text.replace("\\n", "\n").replace(". ", "\n").replace("。", "\n").split("\n")
    return list(filter(None, map(str.strip, lines)))


def shared_share(old: str, new: str) -> float:
    """The share of `new` that `old` holds too, wherever it stands."""
    old_span, span = changed_spans(old, new)
    if len(span) > _EXCERPT and "".join(old_span.split()) == "".join(span.split()):
        return 1.0
    known = set(sentences(old_span))
    unshared = sum(len(sentence) + 1 for sentence in sentences(span) if sentence not in known)
    return max(0.0, 1 - unshared / max(1, len(new)))

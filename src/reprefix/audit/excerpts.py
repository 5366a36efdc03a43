"""Logged text on its way into a report."""

import re
from difflib import SequenceMatcher

from reprefix.prefix import common_length

_KEY = re.compile(
    r"(?:\b(?:sk|pk|rk|xai|gsk|hf|gh[pousr]|github_pat|xox[a-z])[-_]|\bAIza|\bAKIA|\beyJ|(?<=Bearer ))"
    r"[\w.+/=-]{12,}"
)
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}
_LEAD = 56  # characters, so that the change stays in view
_REJOINED = 12  # equal characters that show the change to be over


def masked(text: str) -> str:
    """Hide what looks like a credential: prompts and tool definitions sometimes hold one."""
    return _KEY.sub("[redacted]", text)


def visible(text: str) -> str:
    """Spell out whatever a terminal would obey or a reader could not see."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else _ESCAPES.get(each) or ascii(each)[1:-1] for each in text)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


def around_difference(before: str, after: str) -> list[tuple[str, str, str]]:
    """Each excerpt as what leads up to the change, the change, and what follows it in both."""
    head = common_length(before, after)
    match = SequenceMatcher(None, before, after, autojunk=False).find_longest_match(head, None, head, None)
    rejoins = match.size >= _REJOINED or (match.size and match.a + match.size == len(before))
    ends = (match.a, match.b) if rejoins else (len(before), len(after))
    lead = before[:head] if head <= _LEAD else "…" + before[head - _LEAD : head]
    return [(lead, text[head:end], text[end:]) for text, end in zip((before, after), ends, strict=True)]

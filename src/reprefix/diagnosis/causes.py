"""Why a cache was missed, and what to do about it."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

Cause = Literal[
    "volatile_text",
    "whitespace",
    "key_order",
    "tools_reordered",
    "tools_changed",
    "content_reordered",
    "content_changed",
    "history_rewritten",
    "setting_changed",
    "model_changed",
    "expired",
    "concurrent_write",
    "no_breakpoint",
    "breakpoint_misplaced",
    "lookback_exceeded",
    "evicted",
    "below_minimum",
    "routed_elsewhere",
    "unexplained",
]

TITLES: Mapping[Cause, str] = {
    "volatile_text": "Changing text stands ahead of stable text",
    "whitespace": "Only whitespace differs",
    "key_order": "JSON keys come in another order",
    "tools_reordered": "Tools come in another order",
    "tools_changed": "The tools changed",
    "content_reordered": "The same passages come in another order",
    "content_changed": "Instructions or reference text changed",
    "history_rewritten": "Earlier turns were rewritten",
    "setting_changed": "A setting that is part of the prefix changed",
    "model_changed": "The model changed",
    "expired": "The entry had expired",
    "concurrent_write": "The entry was not yet readable",
    "no_breakpoint": "Caching was not asked for",
    "breakpoint_misplaced": "Nothing was written where the prompt repeats",
    "lookback_exceeded": "The entry was out of the marker's reach",
    "evicted": "The entry was evicted",
    "below_minimum": "The shared prefix is too short to be cached",
    "routed_elsewhere": "The entry is in another cache",
    "unexplained": "The rules predict a hit, and the provider reports none",
}

_PLACE_A_MARKER = "Put a cache marker on the last block that repeats, or let `reprefix proxy` place it."
_FIXES: Mapping[Cause, str] = {
    "volatile_text": "Move what changes behind all that is stable, such as into the newest message.",
    "whitespace": "Build the text one way: normalize line endings and spaces, and fix the JSON separators.",
    "key_order": "Serialize objects in one order, and replay tool calls exactly as they came. "
    "A store such as Postgres jsonb reorders keys, so keep the text. Or run `reprefix proxy --repair`.",
    "tools_reordered": "Sort the tools by name before sending them, or run `reprefix proxy --repair`.",
    "tools_changed": "Send the same tools on every request, and restrict them with tool_choice or allowed "
    "tools. Keep changing facts out of their descriptions.",
    "content_reordered": "Order the passages by a stable key, such as their id, not by score.",
    "content_changed": "One miss after a release is expected. For variants, put the part that they share "
    "first, in a block of its own, and what differs after it.",
    "history_rewritten": "Only append to history. Where you must trim or summarize, do it rarely and in "
    "large steps, not on every turn.",
    "setting_changed": "Keep this setting the same for all requests that share the prefix.",
    "model_changed": "Each model has its own cache. Keep a conversation on one model, and hand side tasks to "
    "another in a conversation of their own.",
    "expired": "Send requests that share a prefix closer together. This model has no lifetime that long.",
    "concurrent_write": "Send one request, then the rest when its reply begins, as `reprefix proxy` does.",
    "no_breakpoint": _PLACE_A_MARKER,
    "breakpoint_misplaced": _PLACE_A_MARKER,
    "lookback_exceeded": "Keep a marker where the last request ended, or let `reprefix proxy` place it.",
    "evicted": "Give the cache more memory or a disk tier. `reprefix plan capacity` shows how much it needs.",
    "below_minimum": "Lengthen the stable part past the minimum with content that helps, such as examples, "
    "or use a model with a lower minimum.",
    "routed_elsewhere": "Send requests that share a prefix to one deployment, under one cache key.",
    "unexplained": "Check that nothing between this log and the provider edits requests or switches accounts "
    "or regions. Some caches are best effort, and miss now and then.",
}


class Miss(Struct, frozen=True, kw_only=True, gc=False):
    """Tokens that an earlier request had sent, and that this one paid for again."""

    cause: Cause
    lost_tokens: int
    earlier: int  # the index of the request that this one is held against
    detail: str = ""  # a sentence on this very miss
    path: str | None = None
    offset: int | None = None  # of the first differing character, where the path leads to a text
    before: str | None = None  # the earlier request around that point
    after: str | None = None
    break_tokens: int | None = None  # how far into the prompt that point lies
    pause_s: float | None = None  # since the entry's last use, where it had expired
    remedy: str = ""  # replaces the cause's usual fix

    @property
    def fix(self) -> str:
        return self.remedy or _FIXES[self.cause]


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length * (2 if unit == "days" else 1):
            return f"{round(seconds / length, 1):g} {unit}"
    return f"{seconds:.2g} s"

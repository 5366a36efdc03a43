"""A prompt's prefixes, named and measured, as one cache would see them."""

from collections.abc import Hashable
from itertools import accumulate

from reprefix.chat.request import Request
from reprefix.providers.outline import SECTIONS, UNSEEN, Links, Outline, outline, portable_id
from reprefix.providers.rules import Rules


class Chain:
    """Position n is the prefix that ends with segment n. Requests that share its name share its entry.

    `scope` is whatever else separates caches: model, tenant and host. Tokens are estimates, scaled
    to `prompt_tokens` where the whole prompt's count is known. Names are valid in this process only, unless
    they are `portable`.
    """

    def __init__(
        self, outline: Outline, rules: Rules, scope: Hashable, prompt_tokens: int | None = None
    ) -> None:
        self.outline = outline
        self.rules = rules
        self.markers = dict(outline.markers)
        self.total = prompt_tokens or outline.tokens or estimate_tokens(sum(outline.segments.sizes), rules)
        self.scope = scope
        self.root = hash((scope, outline.key))
        self.tokens = self._measure(outline.segments)
        # The names and lengths of all the prefixes that this cache tells apart, even inside a segment.
        blocks = outline.blocks
        self.finest = (
            self._name(blocks or outline.segments),
            self._measure(blocks) if blocks else self.tokens,
        )
        self._names = None if blocks else self.finest[0]

    @classmethod
    def of(
        cls,
        request: Request,
        rules: Rules,
        scope: Hashable = "",
        prompt_tokens: int | None = None,
        portable: bool = False,
    ) -> "Chain":
        identify = portable_id if portable else hash
        root = identify(ascii((request.model, scope)).encode())
        return cls(outline(request, rules, identify), rules, root, prompt_tokens)

    @property
    def names(self) -> list[int]:
        if self._names is None:
            self._names = self._name(self.outline.segments)
        return self._names

    def __len__(self) -> int:
        return len(self.outline.segments.ids)

    def takes_marker(self, position: int) -> bool:
        """Whether a marker there is both legal and long enough to be cached."""
        return bool(self.outline.markable[position]) and self.tokens[position] >= self.rules.minimum_tokens

    def _name(self, links: Links) -> list[int]:
        ids = links.ids.tolist()
        for name, value in self.outline.settings:
            start = links.starts[SECTIONS.index(self.rules.settings[name])]
            if start < len(ids):
                ids[start] = hash((ids[start], value))
        name_so_far = self.root
        return [name_so_far := name_so_far if id == UNSEEN else hash((name_so_far, id)) for id in ids]

    def _measure(self, links: Links) -> list[int]:
        total, size = self.total, sum(links.sizes) or 1
        return [so_far * total // size for so_far in accumulate(links.sizes)]


def estimate_tokens(size: int, rules: Rules) -> int:
    """The tokens in `size` bytes of UTF-8. Providers hide their framing, and some their tokenizers."""
    return round(size / rules.characters_per_token)

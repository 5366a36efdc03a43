"""A tokenizer that tells a template's control tokens from the same spellings in users' text.

`escape` breaks each spelling with a secret string. The tokenizer looks for control tokens first, and misses
the broken ones. Its normalizer then drops the secret, so the spelling is tokenized as ordinary text, in its
context.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reprefix.errors import InvalidInputError, ModelError, needing

with needing("tokenizer"):
    from tokenizers import AddedToken, Tokenizer, normalizers

_HEAD = 8  # some models have thousands of control tokens, but few distinct beginnings


class Vocabulary:
    """`template` is the chat template's source: added tokens that it spells are control tokens too."""

    def __init__(self, folder: Path, template: str) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read tokenizer.json in {folder}: {error}") from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added = self._tokenizer.get_added_tokens_decoder()
        controls = {number: token for number, token in added.items() if _is_control(token, template)}
        self.controls: dict[str, int] = {token.content: number for number, token in controls.items()}
        self.secret = f"~{secrets.randbelow(10**24):024}"
        heads = {f"{re.escape(text[0])}(?={re.escape(text[1:_HEAD])})" for text in self.controls}
        self._heads = re.compile("|".join(heads) or "(?!)")
        self._match_before_normalizing([token for token in controls.values() if token.normalized])
        steps = [normalizers.Replace(self.secret, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def escape(self, value: Any) -> Any:
        """A string, or every string and key of a JSON value, made safe to put beside control tokens."""
        match value:
            case str():
                return self._heads.sub(rf"\g<0>{self.secret}", value)
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
            case list():
                return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, *, framed: bool = False) -> list[int]:
        """`framed` adds what the tokenizer puts around a text of its own, such as a start token."""
        return self.encode_and_locate(text, (), framed=framed)[0]

    def encode_and_locate(
        self, text: str, offsets: Sequence[int], *, framed: bool = False
    ) -> tuple[list[int], list[int]]:
        """The tokens, and how many of them end at or before each of the character offsets."""
        # Unlike `encode`, both of these let go of the GIL.
        encode = self._tokenizer.encode_batch if offsets else self._tokenizer.encode_batch_fast
        try:
            [encoding] = encode([text], add_special_tokens=framed)
        except (TypeError, UnicodeError) as error:
            raise InvalidInputError("the text is not valid Unicode: it has a lone surrogate") from error

        def end_of(token: int) -> int:
            return int((encoding.token_to_chars(token) or (0, 0))[1])

        return encoding.ids, [bisect_right(range(len(encoding)), offset, key=end_of) for offset in offsets]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def split_controls(self, text: str) -> list[str]:
        """The text in runs, with each control token a run of its own."""
        present = sorted((control for control in self.controls if control in text), key=len, reverse=True)
        return [run for run in re.split(f"({'|'.join(map(re.escape, present)) or '(?!)'})", text) if run]

    def _match_before_normalizing(self, tokens: Sequence[Any]) -> None:
        for token in tokens:
            sides = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            self._tokenizer.add_tokens([AddedToken(token.content, normalized=False, **sides)])


def _is_control(token: Any, template: str) -> bool:
    spelling = token.content.strip()
    return len(spelling) > 1 and (token.special or (spelling[0] in "<[" and spelling in template))

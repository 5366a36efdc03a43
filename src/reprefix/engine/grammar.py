"""Holds a reply to a grammar, with llguidance."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from reprefix.errors import InvalidInputError, UnsupportedError


class Constraint:
    """Where one sample stands in its grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary)

    def forbidden(self) -> Tensor:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        return torch.from_numpy(allowed[: self._vocabulary] == 0)

    def accept(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise InvalidInputError(f"the schema or grammar cannot be followed: {_first_line(self._matcher)}")


class Grammars:
    def __init__(self, folder: Path, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._folder, self._vocabulary, self._end_tokens = folder, vocabulary, sorted(end_tokens)

    def compile(self, grammar: str) -> Constraint:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidInputError(f"the schema or grammar cannot be enforced: {_first_line(matcher)}")
        return Constraint(matcher, self._vocabulary)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        source = (self._folder / "tokenizer.json").read_text("utf-8")
        try:
            tokenizer = LLTokenizer(source, eos_token=self._end_tokens or None)
            if tokenizer.vocab_size < self._vocabulary:  # models pad their vocabulary
                tokenizer = LLTokenizer(source, self._vocabulary, self._end_tokens or None)
        except ValueError as error:
            raise UnsupportedError(f"this model's tokenizer cannot follow a grammar: {error}") from error
        return tokenizer


def _first_line(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0]

"""One sample's output: its text, its logprobs and its end."""

from collections.abc import Collection

from torch import Tensor

from reprefix.engine.job import Event, Finished, Logprob, Token
from reprefix.engine.sampler import Sampler
from reprefix.engine.text import Pieces, TextStream


class Reply:
    def __init__(
        self, sample: int, sampler: Sampler, pieces: Pieces, end_tokens: Collection[int], max_tokens: int
    ) -> None:
        self.sampler = sampler
        self._sample, self._pieces, self._max_tokens = sample, pieces, max_tokens
        self._end_tokens = () if sampler.sampling.ignore_eos and not sampler.is_constrained else end_tokens
        self._text = TextStream(sampler.sampling.stop)
        self._length = 0

    @property
    def wants_logprobs(self) -> bool:
        return self.sampler.sampling.logprobs is not None

    def extend(self, token: int, logprobs: Tensor | None) -> list[Event]:
        """`logprobs` are the model's own, before penalties and temperature."""
        if not self._max_tokens:
            return [Finished(self._sample, "length", 0)]
        self.sampler.accept(token)
        self._length += 1
        ended = token in self._end_tokens
        final = ended or self._length == self._max_tokens
        text = self._text.feed(b"" if token in self._pieces.silent else self._pieces[token], final=final)
        events: list[Event] = [Token(self._sample, token, text, *self._report(token, logprobs))]
        if stop := self._text.stopped_by:
            events.append(Finished(self._sample, "stop", self._length, stop))
        elif final:
            events.append(Finished(self._sample, "end" if ended else "length", self._length))
        return events

    def _report(self, token: int, logprobs: Tensor | None) -> tuple[Logprob | None, tuple[Logprob, ...]]:
        if logprobs is None:
            return None, ()
        tokens = [
            token,
            *logprobs.topk(min(self.sampler.sampling.logprobs or 0, len(logprobs))).indices.tolist(),
        ]
        values = logprobs[tokens].tolist()
        own, *others = (Logprob(t, self._pieces[t], value) for t, value in zip(tokens, values, strict=True))
        return own, tuple(others)

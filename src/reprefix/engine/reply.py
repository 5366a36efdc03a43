"""One sample's output: its text, its logprobs and its end."""

from collections.abc import Collection

from reprefix.engine.job import Event, Finished, Logprob, Token
from reprefix.engine.sampler import Ranking, Sampler
from reprefix.engine.text import Pieces, TextStream


class Reply:
    def __init__(
        self, sample: int, sampler: Sampler, pieces: Pieces, end_tokens: Collection[int], max_tokens: int
    ) -> None:
        self.sampler = sampler
        self._sample, self._pieces, self._max_tokens = sample, pieces, max_tokens
        self._end_tokens = () if sampler.sampling.ignore_eos and not sampler.constraint else end_tokens
        self._text = TextStream(sampler.sampling.stop)
        self._length = 0

    def extend(self, token: int, ranking: Ranking) -> list[Event]:
        if not self._max_tokens:
            return [Finished(self._sample, "length", 0)]
        self.sampler.accept(token)
        self._length += 1
        ended = token in self._end_tokens
        final = ended or self._length == self._max_tokens
        text = self._text.feed(b"" if token in self._pieces.silent else self._pieces[token], final=final)
        events: list[Event] = [Token(self._sample, token, text, *self._report(ranking))]
        if stop := self._text.stopped_by:
            events.append(Finished(self._sample, "stop", self._length, stop))
        elif final:
            events.append(Finished(self._sample, "end" if ended else "length", self._length))
        return events

    def _report(self, ranking: Ranking) -> tuple[Logprob | None, tuple[Logprob, ...]]:
        if not ranking:
            return None, ()
        own, *others = (Logprob(token, self._pieces[token], value) for token, value in ranking)
        return own, tuple(others)

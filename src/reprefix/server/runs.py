"""A request's jobs in the engine, heard as the events of one reply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from reprefix.chat.reply import Began, Ended, ReplyEvent, Scored
from reprefix.chat.usage import Usage
from reprefix.engine.job import Event, Failed, Finished, Job, Listener, Logprob, Started, Token
from reprefix.server.relay import Inbox, Relay
from reprefix.templates.outline import Outline
from reprefix.templates.reading import ReplyReader

LONG_TTL_S = 3600  # from here on, a write counts as Anthropic's 1h or OpenAI's 12h kind


@dataclass(frozen=True, slots=True)
class Order:
    jobs: Sequence[Job]  # one for each prompt, all with the same sampling
    outline: Outline


class Run:
    """Leaving the `with` block cancels what is unfinished, even if another thread is still submitting it."""

    def __init__(self, relay: Relay) -> None:
        self.tokens: list[int] = []  # of the first sample, after its prompt's
        self._inbox = Inbox(relay)
        self._cancels: list[Callable[[], None]] = []
        self._is_closed = False
        self._readers: dict[int, ReplyReader] = {}  # of the samples that are under way

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        if not self.is_over:
            for cancel in self._cancels:
                cancel()

    @property
    def is_over(self) -> bool:
        return not self._readers

    def start(
        self, order: Order, submit: Callable[[Job, Listener], Callable[[], None]], *, eager: bool
    ) -> None:
        """Any thread may call this. An eager run hears of each token as it comes."""
        self.tokens, n = list(order.jobs[0].tokens), order.jobs[0].sampling.n
        self._readers = {sample: ReplyReader(order.outline, sample) for sample in range(n * len(order.jobs))}
        for index, job in enumerate(order.jobs):
            self._cancels.append(cancel := submit(job, partial(self._inbox.put, eager, index * n)))
            if self._is_closed:
                cancel()

    async def events(self) -> list[ReplyEvent]:
        """What has happened since the last call, after waiting for something to."""
        return [told for first, event in await self._inbox.take() for told in self._tell(first, event)]

    async def prompt_tokens(self) -> int:
        """Wait for the end of jobs that only compute their prompts."""
        tokens = 0
        while not self.is_over:
            tokens += sum(event.usage.prompt for event in await self.events() if isinstance(event, Began))
        return tokens

    def _tell(self, first_sample: int, event: Event) -> list[ReplyEvent]:
        match event:
            case Token():
                if first_sample == event.sample == 0:
                    self.tokens.append(event.token)
                scores = (_scored(event.logprob, event.alternatives),) if event.logprob else ()
                return self._readers[first_sample + event.sample].read(event.text, scores)
            case Started():
                return [Began(input_usage(event))]
            case Finished():
                reader = self._readers.pop(sample := first_sample + event.sample)
                ended = Ended(sample, event.reason, event.output_tokens, event.stop, reader.reasoning_tokens)
                return [*reader.finish(), ended]
            case Failed():
                raise event.error


def input_usage(started: Started) -> Usage:
    """Tokens count as written if they were computed now and a lease keeps them."""
    read = started.cached_tokens
    kept_long = max([read, *(lease.tokens for lease in started.leased if lease.ttl_s >= LONG_TTL_S)])
    kept = max([read, *(lease.tokens for lease in started.leased)])
    return Usage(
        fresh=started.prompt_tokens - kept, read=read, written=kept - kept_long, written_long=kept_long - read
    )


def _scored(token: Logprob, alternatives: Sequence[Logprob] = ()) -> Scored:
    return Scored(token.token, token.piece, token.logprob, tuple(map(_scored, alternatives)))

"""`reprefix.Engine`: runs batches of prompts in this process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from reprefix.chat.sampling import Sampling
from reprefix.engine.job import Event, Failed, Finished, Job, Logprob, Started, Stats, Token
from reprefix.engine.options import DEFAULT_MODEL, EngineOptions
from reprefix.errors import InvalidInputError, needing
from reprefix.sizes import parse_bytes

with needing("engine"):
    from reprefix.engine.core import Core
    from reprefix.engine.pictures import file_of
    from reprefix.templates.template import Rendered

PromptForm = str | Sequence[Mapping[str, Any]] | Sequence[int]
_DEFAULT_MAX_TOKENS = 256


@dataclass(slots=True)
class Completion:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    alternatives: list[tuple[Logprob, ...]] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(slots=True)
class Result:
    completions: list[Completion]  # one for each of the `n` samples
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return self.completions[0].text


class Engine:
    """A model and its prefix cache, which lasts from batch to batch. Use it from one thread at a time."""

    def __init__(
        self, model: str | Path = DEFAULT_MODEL, *, cache_memory: int | str | None = None, **options: Any
    ) -> None:
        """`options` are the other fields of `EngineOptions`, such as `dtype` and `device`."""
        budget = parse_bytes(cache_memory) if isinstance(cache_memory, str) else cache_memory
        self._core = Core(EngineOptions(str(model), budget, **options))

    def generate(
        self,
        prompts: Sequence[PromptForm],
        *,
        adapter: str | Sequence[str | None] | None = None,
        progress: bool = True,
        **sampling: Any,
    ) -> list[Result]:
        """Run the prompts together, and return their results in order.

        A prompt is raw text, a list of chat messages or a list of token ids. `adapter` is one name for all,
        or one for each. `sampling` takes the fields of `Sampling`; `max_tokens` is 256 unless given.
        """
        if isinstance(prompts, str) or any(isinstance(prompt, Mapping | int) for prompt in prompts):
            raise InvalidInputError("generate takes a list of prompts: put a single one in a list")
        adapters = [adapter] * len(prompts) if adapter is None or isinstance(adapter, str) else adapter
        if len(adapters) != len(prompts):
            raise InvalidInputError(f"there are {len(adapters)} adapter names for {len(prompts)} prompts")
        if isinstance(stop := sampling.get("stop") or (), str):
            stop = [stop]
        settings = Sampling(**{"max_tokens": _DEFAULT_MAX_TOKENS, **sampling, "stop": tuple(stop)})
        results = [Result([Completion() for _ in range(settings.n)]) for _ in prompts]
        failures: list[Exception] = []
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, console=Console(stderr=True), disable=not progress)
        tick = partial(bar.advance, bar.add_task("Generating", total=len(prompts) * settings.n))

        def listen(result: Result, event: Event) -> None:
            _record(result, event)
            if isinstance(event, Finished):
                tick()
            elif isinstance(event, Failed):
                failures.append(event.error)

        jobs = [self._job(prompt, settings, name) for prompt, name in zip(prompts, adapters, strict=True)]
        tickets = [
            self._core.check_in(job, partial(listen, result))
            for job, result in zip(jobs, results, strict=True)
        ]
        try:
            # In sorted order, prompts with a common start run together, however small the cache is.
            for ticket in sorted(tickets, key=lambda ticket: (ticket.job.adapter or "", ticket.prompt.keys)):
                self._core.add(ticket)
            with bar:
                while self._core.busy and not failures:
                    self._core.step()
        finally:
            for ticket in tickets:
                self._core.abort(ticket)
            self._core.flush()
        if failures:
            raise failures[0]
        return results

    def stats(self) -> Stats:
        return self._core.stats()

    def _job(self, prompt: Any, sampling: Sampling, adapter: str | None) -> Job:
        if isinstance(prompt, str):
            rendered = Rendered(tuple(self._core.template.encode(prompt)))
        elif all(isinstance(item, int) for item in prompt):
            rendered = Rendered(tuple(prompt))
        else:
            rendered = self._core.template.render_messages([_with_files(message) for message in prompt])
        return Job(tokens=rendered.tokens, images=rendered.images, sampling=sampling, adapter=adapter)


def _with_files(part: Any) -> Any:
    """A message, or a block of one, with each image as the bytes of a file."""
    match part:
        case {"content": [*blocks]}:
            return {**part, "content": [_with_files(block) for block in blocks]}
        case {"type": "image", "image": image}:
            return {**part, "image": file_of(image)}
    return part


def _record(result: Result, event: Event) -> None:
    match event:
        case Started():
            result.prompt_tokens, result.cached_tokens = event.prompt_tokens, event.cached_tokens
        case Token():
            completion = result.completions[event.sample]
            completion.text += event.text
            completion.tokens.append(event.token)
            if event.logprob:
                completion.logprobs.append(event.logprob)
                completion.alternatives.append(event.alternatives)
        case Finished():
            result.completions[event.sample].finish_reason = event.reason

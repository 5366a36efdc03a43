"""Turns what a request asks for into the engine's jobs. It knows no HTTP, and may block."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from reprefix.chat.generation import Generation, Text, ToolCall, Turn
from reprefix.chat.sampling import Sampling
from reprefix.engine.job import EVERYONE, Job, Lease
from reprefix.errors import InvalidInputError, PromptTooLongError, ReprefixError
from reprefix.formats import decode
from reprefix.formats.serving.caches import read_cache
from reprefix.prefix import common_length, digest
from reprefix.server.history import History
from reprefix.server.models import Models
from reprefix.server.named import NamedCaches
from reprefix.server.runs import Order
from reprefix.templates.template import Rendered

if TYPE_CHECKING:
    from reprefix.engine.worker import Worker

MIN_CHARACTER_LIMIT = 1_000_000

_CHARACTERS_PER_TOKEN = 32  # far above any real text: a longer prompt is refused without tokenizing it


class Service:
    def __init__(
        self, worker: "Worker", model: str, named: MutableMapping[str, bytes], clock: Callable[[], float]
    ) -> None:
        self.worker = worker
        self.clock = clock
        self.models = Models(model, worker.adapters)
        self.history = History()
        self.named = NamedCaches(named, clock)
        self._max_characters = max(MIN_CHARACTER_LIMIT, _CHARACTERS_PER_TOKEN * worker.context_tokens)

    def recall(self, generation: Generation, tenant: str) -> Generation:
        """The request with what it refers to put ahead of it: an earlier response, or a named cache."""
        model = self.models.find(generation.model)
        if generation.previous_response_id is not None:
            earlier = self.history.get(tenant, generation.previous_response_id)
            return replace(generation, turns=earlier.turns + generation.turns)
        if generation.cached_content is None:
            return generation
        cache = self.named.get(tenant, generation.cached_content)
        if cache.model != model:
            raise InvalidInputError(f"{cache.name} was made for the model {cache.model}", "cachedContent")
        cached = read_cache(decode(self.named.request(cache)), cache.created).generation
        turns = _joined(cached.turns, generation.turns)
        return replace(generation, turns=turns, tools=cached.tools, tool_choice=cached.tool_choice)

    def order(self, generation: Generation, tenant: str) -> Order:
        prompts = [self._raw(prompt) for prompt in generation.prompts] or [self._render(generation)]
        return Order([self._job(generation, tenant, prompt) for prompt in prompts], prompts[0].outline)

    def order_keeping(self, generation: Generation, tenant: str, ttl_s: float, name: str) -> Order:
        """Computes and leases a prompt up to its last block, which is all that later requests will share."""
        prompts = [self._raw(prompt) for prompt in generation.prompts] or [self._render_start(generation)]
        jobs = [self._job(generation, tenant, prompt) for prompt in prompts]
        nothing = Sampling(max_tokens=0)
        kept = [replace(job, sampling=nothing, leases=(Lease(len(job.tokens), ttl_s, name),)) for job in jobs]
        return Order(kept, prompts[0].outline)

    def prepare_next_turn(
        self, generation: Generation, tenant: str, reply: Turn, seen: Sequence[int]
    ) -> None:
        """While the client runs its tools, compute their calls as the next prompt will spell them.

        A model may write a text with other tokens than the tokenizer gives it, and reuse would end there.
        `seen` are the tokens of the prompt and the reply.
        """
        if generation.prefill or not any(isinstance(part, ToolCall) for part in reply.parts):
            return
        with suppress(ReprefixError):  # the next request will hear of it, if it still applies
            history = self.worker.template.render_history(_instructed(generation), reply)
            if common_length(history.tokens, tuple(seen)) < len(history.tokens) - 1:
                quiet = replace(generation, sampling=Sampling(max_tokens=0), ttl_s=None)
                self.worker.submit(self._job(quiet, tenant, history), lambda event: None)

    def _raw(self, prompt: str | tuple[int, ...]) -> Rendered:
        template, context = self.worker.template, self.worker.context_tokens
        tokens = template.encode(prompt, self._max_characters) if isinstance(prompt, str) else prompt
        if len(tokens) >= context:  # before the rest of a batch is tokenized in vain
            raise PromptTooLongError(
                f"a prompt has {len(tokens)} tokens, and the model's context holds {context}"
            )
        return Rendered(tuple(tokens))

    def _render(self, generation: Generation) -> Rendered:
        return self.worker.template.render(_instructed(generation), self._max_characters)

    def _render_start(self, generation: Generation) -> Rendered:
        return self.worker.template.render_start(_instructed(generation), self._max_characters)

    def _job(self, generation: Generation, tenant: str, prompt: Rendered) -> Job:
        marks = [*prompt.marks, (len(prompt.tokens), generation.ttl_s or 0)]
        sampling = generation.sampling
        is_salted = (generation.salt or generation.cache_key) and tenant != EVERYONE
        return Job(
            tokens=prompt.tokens,
            sampling=replace(sampling, stop=sampling.stop + prompt.stops) if prompt.stops else sampling,
            tenant=tenant,
            salt=digest(salt=generation.salt, key=generation.cache_key).hex() if is_salted else "",
            adapter=self.models.adapter(generation.model),
            leases=tuple(Lease(tokens, ttl_s) for tokens, ttl_s in marks if tokens and ttl_s),
            grammar=prompt.grammar,
            images=prompt.images,
        )


def _instructed(generation: Generation) -> Generation:
    if not generation.instructions:
        return generation
    return replace(
        generation, turns=_joined((Turn("system", (Text(generation.instructions),)),), generation.turns)
    )


def _joined(first: tuple[Turn, ...], second: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """A cached document and the question about it are one turn, as they would be if sent together."""
    if first and second and first[-1].role == second[0].role != "tool":
        return (*first[:-1], Turn(first[-1].role, first[-1].parts + second[0].parts), *second[1:])
    return first + second

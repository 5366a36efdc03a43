"""The engine's loop: plan a step, run it, and tell each job what came of it. One thread drives it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from reprefix.engine.batching import PAGE_TOKENS, Batch
from reprefix.engine.cache import Namespace, PagedCache
from reprefix.engine.disk.tier import DiskTier
from reprefix.engine.grammar import Constraint, Grammars
from reprefix.engine.job import Event, Failed, Finished, Job, Listener, Started, Stats, Token
from reprefix.engine.leases import Leases
from reprefix.engine.loading import Folders, load_backend
from reprefix.engine.options import EngineOptions
from reprefix.engine.reply import Reply
from reprefix.engine.sampler import Sampler, decide
from reprefix.engine.scheduler import Plan, Request, Scheduler
from reprefix.engine.text import Pieces
from reprefix.engine.tiles import Prompt, Tiler
from reprefix.engine.vision import Vision
from reprefix.errors import InvalidInputError, PromptTooLongError, ReprefixError, UnsupportedError
from reprefix.templates.template import Template

logger = logging.getLogger(__name__)
_READY_BYTES = 256 << 20  # first touching memory costs a virtual machine a tenth of a cold prefill


@dataclass(eq=False, slots=True)
class Ticket:
    """A job that passed its checks, and its samples that are under way."""

    prompt: Prompt
    listener: Listener
    max_tokens: int
    constraint: Constraint | None
    started: bool = False
    requests: list[Request] = field(default_factory=list)

    @property
    def job(self) -> Job:
        return self.prompt.job


class Core:
    @torch.inference_mode()
    def __init__(self, options: EngineOptions, clock: Callable[[], float] = time.time) -> None:
        folders = Folders.of(options)
        self.backend = load_backend(folders, options)
        self.template = Template(folders.model)
        self.adapters = tuple(options.adapters)
        self.cache = PagedCache(len(self.backend.kv), self.backend)
        self.leases = Leases(self.cache, clock)
        self.scheduler = Scheduler(self.cache, self.leases, self.backend.step_tokens)
        self.disk = options.cache_dir and DiskTier(
            options, folders, self.backend, self.cache, self.leases, clock
        )
        self._pieces = Pieces(folders.model, self.template.end_tokens)
        self._grammars = Grammars(folders.model, self.backend.shape.vocabulary, self.template.end_tokens)
        tower = self.backend.network.tower
        self._vision = tower and Vision(
            Tiler(folders.model, tower.placeholder, tower.tile_tokens), self.backend
        )
        self._replies: dict[Request, tuple[Ticket, Reply]] = {}
        self._reused = self._computed = self._generated = 0

    @property
    def busy(self) -> bool:
        return bool(self._replies)

    def expand(self, job: Job) -> Prompt:
        """The job with its images spelled out. Any thread may call this."""
        if not job.images:
            return Prompt(job, job.tokens)
        if not self._vision:
            raise UnsupportedError("this model takes no images")
        return self._vision.tiler.expand(job)

    def check_in(self, job: Job, listener: Listener) -> Ticket:
        """Refuse a job that cannot run. Any thread may call this."""
        prompt = self.expand(job)
        length, shape = len(prompt.keys), self.backend.shape
        capacity = self.cache.pool.total * PAGE_TOKENS
        if not length:
            raise InvalidInputError("the prompt is empty")
        for limit, name in ((shape.context_tokens, "the model's context"), (capacity, "the cache memory")):
            if length >= limit:
                raise PromptTooLongError(
                    f"the prompt has {length} tokens, and {name} holds {limit} with the reply"
                )
        named = (*job.tokens, *job.sampling.logit_bias)
        if min(named) < 0 or max(named) >= shape.vocabulary:
            raise InvalidInputError(f"token ids must be between 0 and {shape.vocabulary - 1}")
        if job.adapter is not None and job.adapter not in self.adapters:
            raise InvalidInputError(f"there is no adapter named {job.adapter!r}")
        room, asked = min(shape.context_tokens, capacity) - length, job.sampling.max_tokens
        constraint = None if job.grammar is None else self._grammars.compile(job.grammar)
        return Ticket(prompt, listener, room if asked is None else min(asked, room), constraint)

    def add(self, ticket: Ticket) -> None:
        self._add_sample(ticket, 0)

    def abort(self, ticket: Ticket, error: Exception | None = None) -> None:
        """End what is left of a job, and tell its listener if there is an error."""
        was_live = bool(ticket.requests)
        for request in list(ticket.requests):
            self._retire(request)
        if error and was_live:
            ticket.listener(Failed(error))

    def abort_all(self, error: Exception) -> None:
        for ticket, _ in list(self._replies.values()):
            self.abort(ticket, error)

    @torch.inference_mode()
    def step(self) -> None:
        self.leases.expire()
        if plan := self.scheduler.plan():
            try:
                self._run(plan)
            except Exception as error:  # such as a GPU out of memory: the jobs outside this step go on
                logger.exception("a step failed")
                self._abort_plan(plan, error)
        if self.disk:
            self.disk.save()

    @torch.inference_mode()
    def flush(self) -> None:
        """Wait, for a bounded time, until the disk has what it was given."""
        if self.disk:
            self.disk.flush()

    @torch.inference_mode()
    def rest(self) -> bool:
        """Put an idle moment to use. False when there is nothing left to do."""
        return self.cache.touch_ahead(_READY_BYTES // self.backend.page_bytes)

    def stats(self) -> Stats:
        return Stats(
            tokens_reused=self._reused,
            tokens_from_disk=self.disk.tokens_read if self.disk else 0,
            tokens_computed=self._computed,
            tokens_generated=self._generated,
            tokens_evicted=self.cache.tokens_evicted,
            image_tiles_encoded=self._vision.tiles_encoded if self._vision else 0,
            preemptions=self.scheduler.preemptions,
            pages_total=self.cache.pool.total,
            pages_used=self.cache.pool.total - self.cache.pool.free,
            pages_leased=self.leases.pages,
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
        )

    def _run(self, plan: Plan) -> None:
        if self._vision and not (plan := self._with_images(plan, self._vision)):
            return
        began, batch = time.perf_counter(), Batch.of([span for _, span in plan])
        logits = self.backend.logits(batch)
        self.scheduler.advance(plan)
        self._computed += len(batch.tokens)
        self._sample([request for request, span in plan if span.sampled], logits)
        if self.disk:
            self.disk.pace.observe(len(batch.tokens), time.perf_counter() - began)

    def _with_images(self, plan: Plan, vision: Vision) -> Plan:
        """The spans that can run now. An image that does not decode fails its own job alone."""
        filled = []
        for request, span in plan:
            if request in self._replies:
                ticket = self._replies[request][0]
                try:
                    filled.append((request, vision.fill(request, span, ticket.prompt.tiles)))
                except Exception as error:
                    if not isinstance(error, ReprefixError):
                        logger.exception("an image could not be encoded")
                    self.abort(ticket, error)
        return [(request, span) for request, span in filled if span.tokens and request in self._replies]

    def _add_sample(self, ticket: Ticket, sample: int) -> None:
        job = ticket.job
        request = Request(Namespace(job.tenant, job.salt, job.adapter), list(ticket.prompt.keys))
        sampler = Sampler(job.sampling, sample, job.tokens, ticket.constraint and ticket.constraint.copy())
        self._replies[request] = (
            ticket,
            Reply(sample, sampler, self._pieces, self.template.end_tokens, ticket.max_tokens),
        )
        ticket.requests.append(request)
        self.scheduler.add(request)

    def _sample(self, requests: list[Request], logits: Tensor) -> None:
        if not requests:
            return
        replies = [self._replies[request][1] for request in requests]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        decisions = decide(logits, [reply.sampler for reply in replies])
        for request, decision in zip(requests, decisions, strict=True):
            if request in self._replies:
                ticket, reply = self._replies[request]
                try:
                    self._continue(ticket, request, reply.extend(*decision))
                except ReprefixError as error:
                    self.abort(ticket, error)

    def _continue(self, ticket: Ticket, request: Request, events: list[Event]) -> None:
        if not ticket.started:
            self._start(ticket, request)
        for event in events:
            if isinstance(event, Finished):
                self._retire(request)
            elif isinstance(event, Token):
                request.tokens.append(event.token)
                self._generated += 1
            ticket.listener(event)

    def _start(self, ticket: Ticket, request: Request) -> None:
        """The prompt is computed: lease it, and let the other samples reuse it."""
        assert request.holding and request.reused is not None
        job, ticket.started = ticket.job, True
        self.cache.publish(request.holding, request.tokens)
        if self.disk:
            self.disk.offer(request.namespace, request.tokens)
        self.leases.hit(request.namespace, request.tokens)
        asked = sorted(job.leases, key=lambda lease: lease.tokens)
        leased = tuple(
            lease for lease in asked if self.leases.grant(request.namespace, request.tokens, lease)
        )
        self._reused += request.reused
        for sample in range(1, job.sampling.n):
            self._add_sample(ticket, sample)
        ticket.listener(Started(len(request.tokens), request.reused, leased))

    def _retire(self, request: Request) -> None:
        ticket, _ = self._replies.pop(request)
        ticket.requests.remove(request)
        self.scheduler.remove(request)
        if self._vision:
            self._vision.forget(request)

    def _abort_plan(self, plan: Plan, error: Exception) -> None:
        for request, _ in plan:
            if request in self._replies:
                self.abort(self._replies[request][0], error)

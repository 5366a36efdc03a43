"""python -m benchmarks.serving.profile

Runs the workloads on the CPU engine in this process, and splits their time by kind of work.
"""

import time
from collections import Counter
from collections.abc import Callable
from random import Random
from unittest.mock import patch

import click
import torch
from llguidance import LLMatcher

from benchmarks.served import MODEL
from benchmarks.serving.workloads import HEADLINE, SCHEMA, WORKLOADS, Workload
from reprefix.chat.sampling import Sampling
from reprefix.engine import core as loop
from reprefix.engine.core import Core
from reprefix.engine.cpu import modules, packing
from reprefix.engine.job import Event, Finished, Job, Token
from reprefix.engine.options import EngineOptions
from reprefix.engine.scheduler import MAX_RUNNING
from reprefix.sizes import parse_bytes


def drive(core: Core, workload: Workload, random: Random) -> None:
    """Each client starts its next turn when its last one ends."""
    vocabulary = range(100, core.backend.shape.vocabulary)
    queue = iter(workload.build(lambda tokens: random.choices(vocabulary, k=tokens), random))
    options = {"temperature": 0} | workload.options
    grammar = LLMatcher.grammar_from_json_schema(SCHEMA) if options.pop("response_format", None) else None
    sampling = Sampling(max_tokens=workload.output_tokens, ignore_eos=True, **options)

    def send(history: list[int], turns: list[list[int]]) -> None:
        if not turns:
            if not (conversation := next(queue, None)):
                return
            history, turns = list(conversation.system or ()), conversation.turns

        def listen(event: Event) -> None:
            if isinstance(event, Token):
                history.append(event.token)
            elif isinstance(event, Finished):
                send(history, turns[1:])

        history += turns[0]
        core.add(core.check_in(Job(tokens=tuple(history), sampling=sampling, grammar=grammar), listen))

    for _ in range(workload.clients):
        send([], [])
    while core.busy:
        core.step()


def age(core: Core, tokens: int, random: Random) -> None:
    """Leave the tree and the pages as mixed traffic would. The model is skipped, to save the hours."""
    logits = torch.zeros(MAX_RUNNING, 2)
    with patch.object(core.backend, "logits", lambda batch: logits[: len(batch.sampled)]):
        while core.stats().tokens_computed < tokens:
            drive(core, random.choice([*HEADLINE.values(), WORKLOADS["short"]]), random)


def timed(function: Callable, kind: str, seconds: Counter) -> Callable:
    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds[kind] += time.perf_counter() - start
        return result

    return wrapper


@click.command(help=__doc__)
@click.option("--model", default=MODEL)
@click.option(
    "--workload", "-w", "names", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(HEADLINE)
)
@click.option("--cache-memory", type=parse_bytes, metavar="SIZE")
@click.option("--after", default=0, help="Millions of tokens of earlier traffic.")
def main(model: str, names: list[str], cache_memory: int | None, after: int) -> None:
    core, seconds, random = Core(EngineOptions(model, cache_memory, device="cpu")), Counter(), Random(0)
    age(core, after * 10**6, random)
    kinds = {
        "Linear": [(packing, "multiply")],
        "Attention": [(modules, "attend")],
        "Norm, RoPE": [(modules, "normalize"), (modules, "deposit")],
        "New pages": [(core.backend, "clear_page"), (core.backend, "copy_page")],
        "Sampling": [(loop, "decide")],
    }
    for kind, places in kinds.items():
        for owner, name in places:
            setattr(owner, name, timed(getattr(owner, name), kind, seconds))
    click.echo(
        f"| Seconds | Total | {' | '.join(kinds)} | Python and the rest |\n{'|---' * (len(kinds) + 3)}|"
    )
    for name in names:
        while core.rest():  # as a server does between requests
            pass
        seconds.clear()
        timed(drive, "Total", seconds)(core, WORKLOADS[name], random)
        total, parts = seconds["Total"], [seconds[kind] for kind in kinds]
        click.echo(
            f"| {name} | {' | '.join(f'{part:.2f}' for part in (total, *parts, total - sum(parts)))} |"
        )


if __name__ == "__main__":
    main()

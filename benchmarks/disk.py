"""What the disk tier gains after a restart, and what it costs, through `reprefix serve`.

python -m benchmarks.disk restart
python -m benchmarks.disk overhead [-w WORKLOAD] [--repeat N]
python -m benchmarks.disk share
"""

import asyncio
import time
from collections import Counter
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import click
import requests

from benchmarks.served import MODEL, PROSE, served
from benchmarks.serving.__main__ import WARM_UP, Prose, run
from benchmarks.serving.profile import drive, timed
from benchmarks.serving.workloads import HEADLINE, WORKLOADS
from reprefix.engine.core import Core
from reprefix.engine.disk.store import Store
from reprefix.engine.options import EngineOptions

_QUESTION_TOKENS = 30
_SETTLE_S = 0.3  # so that one server's background work does not run in the other's time


def first_token(url: str, model: str, system: str, question: str) -> tuple[float, int]:
    """The seconds until a reply of one token, and the tokens that were cached."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body, start = {"model": model, "messages": messages, "max_tokens": 1}, time.perf_counter()
    usage = requests.post(f"{url}/v1/chat/completions", json=body).json()["usage"]
    return time.perf_counter() - start, usage["prompt_tokens_details"]["cached_tokens"]


@click.group(help=__doc__)
@click.option("--model", default=MODEL)
@click.option("--under", type=click.Path(exists=True), help="A folder on the disk to measure.")
@click.pass_context
def main(context: click.Context, model: str, under: str | None) -> None:
    folder = context.with_resource(TemporaryDirectory(dir=under))
    context.obj = model, folder, Prose(PROSE, model, Random(0))


@main.command()
@click.option("--tokens", default=4000)
@click.option("--repeat", default=5, help="Different prefixes.")
@click.pass_obj
def restart(setting: tuple[str, str, Prose], tokens: int, repeat: int) -> None:
    model, folder, prose = setting
    systems, rows = [prose.draw(tokens) for _ in range(repeat)], {}
    for label in ("cold", "after a restart"):
        with served(model, "--cache-dir", folder) as server:
            time.sleep(1)
            rows[label] = [first_token(server.url, model, it, prose.draw(_QUESTION_TOKENS)) for it in systems]
            stopping = time.perf_counter()
        click.echo(f"Stopped in {time.perf_counter() - stopping:.2f} s")
    for label, results in rows.items():
        click.echo(f"{label}: {', '.join(f'{s:.3f} s ({cached} cached)' for s, cached in results)}")
    cold, warm = (median(seconds for seconds, _ in results) for results in rows.values())
    click.echo(f"Medians: {cold:.3f} s cold, {warm:.3f} s after a restart, {cold / warm:.1f} times sooner")


@main.command()
@click.option("-w", "names", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(HEADLINE))
@click.option("--repeat", default=5, help="Pairs of runs. The median of the pairs' ratios is shown.")
@click.pass_obj
def overhead(setting: tuple[str, str, Prose], names: list[str], repeat: int) -> None:
    (model, folder, prose), random = setting, Random(0)
    with served(model) as plain, served(model, "--cache-dir", folder) as tiered:
        without, with_disk = plain.url, tiered.url
        for url in (without, with_disk):
            asyncio.run(run(url, WARM_UP, WARM_UP.build(prose.draw, random)))
        click.echo("| Seconds | Memory only | With the disk tier | Cost | Range |\n|---|---|---|---|---|")
        for name in names:
            workload, seconds = WORKLOADS[name], {without: [], with_disk: []}
            for index in range(repeat):
                build = workload.build(prose.draw, random)
                for url in (without, with_disk)[:: -1 if index % 2 else 1]:
                    time.sleep(_SETTLE_S)
                    seconds[url].append(asyncio.run(run(url, workload, build)))
            costs = [after / before - 1 for before, after in zip(*seconds.values(), strict=True)]
            click.echo(
                f"| {name} | {median(seconds[without]):.2f} | {median(seconds[with_disk]):.2f} "
                f"| {median(costs):+.1%} | {min(costs):+.1%} to {max(costs):+.1%} |"
            )


@main.command()
@click.pass_obj
def share(setting: tuple[str, str, Prose]) -> None:
    """The time spent inside the tier, on either thread and waiting included, which noise cannot hide."""
    model, folder, _ = setting
    core, seconds, random = Core(EngineOptions(model, cache_dir=Path(folder))), Counter(), Random(0)
    for thread, owner, names in (
        ("engine", core.disk, ("save", "recall", "reclaim")),
        ("writer", Store, ("write", "touch")),
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), thread, seconds))
    click.echo("| Seconds | Workload | Engine's thread | Writer's thread | Share |\n|---|---|---|---|---|")
    for name, workload in HEADLINE.items():
        seconds.clear()
        start = time.perf_counter()
        drive(core, workload, random)
        whole = time.perf_counter() - start
        core.flush()
        parts = f"{seconds['engine']:.3f} | {seconds['writer']:.3f} | {seconds.total() / whole:.1%}"
        click.echo(f"| {name} | {whole:.2f} | {parts} |")


if __name__ == "__main__":
    main()

"""Times the serving workloads in process, on a model of random weights with the shape of Llama 3.1 8B.

Every run has fresh prompts of random tokens. It needs a card of 48 GB, and 16 GB in the temporary folder.
"""

import time
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import torch
import transformers

from benchmarks.gpu.engines import PEER_SETTINGS, ours, peer
from benchmarks.gpu.limit import Card
from benchmarks.gpu.model import LLAMA_8B, save_model
from benchmarks.serving.workloads import HEADLINE, WORKLOADS, Workload

GREEDY = [name for name, workload in WORKLOADS.items() if not workload.options]
SAMPLINGS = {
    "greedy": {},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k": {"temperature": 0.8, "top_k": 40},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.2},
    "logprobs": {"logprobs": 5},
    "grammar": {"grammar": 'start: /[a-zA-Z]*/ "the end."'},
}


def run(engine, workload: Workload, random: Random) -> float:
    """The seconds from the first request to the last reply. A client sends its next turn on each reply."""
    queue = workload.build(lambda tokens: random.choices(range(LLAMA_8B["vocab_size"]), k=tokens), random)
    pending = {}

    def go_on(history, turns):
        if not turns and queue:
            conversation = queue.pop()
            history, turns = conversation.system or [], conversation.turns
        if turns:
            prompt = history + turns[0]
            pending[engine.submit(prompt, workload.output_tokens)] = prompt, turns[1:]

    start = time.perf_counter()
    for _ in range(workload.clients):
        go_on([], [])
    while pending:
        request, reply = engine.wait()
        if len(reply) != workload.output_tokens:
            raise click.ClickException(f"a reply had {len(reply)} tokens, not {workload.output_tokens}")
        prompt, turns = pending.pop(request)
        go_on(prompt + reply, turns)
    return time.perf_counter() - start


def best(engine, name: str, repeat: int, seed: str = "") -> float:
    """One more run comes first, in which kernels compile and graphs are captured."""
    seconds = [run(engine, WORKLOADS[name], Random(f"{name} {seed} {index}")) for index in range(repeat + 1)]
    return min(seconds[1:])


def head(label: str, columns) -> None:
    click.echo()
    row(label, columns, "{}")
    click.echo("|---" * (len(columns) + 1) + "|")


def row(label: str, values, form: str = "{:.3f}") -> None:
    click.echo(f"| {label} | {' | '.join(map(form.format, values))} |")


@click.command(help=__doc__)
@click.option("--workload", "-w", "names", multiple=True, type=click.Choice(GREEDY), default=list(HEADLINE))
@click.option("--peer", "settings", multiple=True, type=click.Choice(PEER_SETTINGS), help="Default: all.")
@click.option("--repeat", default=2, type=click.IntRange(1), help="Timed runs, of which the best counts.")
def main(names: list[str], settings: list[str], repeat: int) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this benchmark needs a CUDA device")
    transformers.logging.disable_progress_bar()
    card, config = Card.measure(), transformers.LlamaConfig(**LLAMA_8B)
    click.echo(f"{card}; torch {torch.__version__}, transformers {transformers.__version__}")
    limits, peers = [card.limit(config, WORKLOADS[name]) for name in names], []
    with TemporaryDirectory() as folder:
        save_model(Path(folder), config)
        with ours(folder) as engine:
            own = [best(engine, name, repeat) for name in names]
            head("Seconds, by way of sampling", SAMPLINGS)
            row(
                names[0],
                [best(engine.sampling(**SAMPLINGS[way]), names[0], repeat, way) for way in SAMPLINGS],
            )
        head("Seconds", names)
        row("The card's limit", limits)
        row("reprefix", own)
        for setting in settings or PEER_SETTINGS:
            with peer(folder, setting) as engine:
                peers.append([best(engine, name, repeat) for name in names])
            row(f"Transformers, {setting}", peers[-1])
    fastest = torch.tensor(peers).amin(0)
    row("reprefix over the best of Transformers", fastest / torch.tensor(own), "{:.2f}x")
    row("The limit over the best of Transformers", fastest / torch.tensor(limits), "{:.2f}x")


if __name__ == "__main__":
    main()

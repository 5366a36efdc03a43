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
from tokenizers import Tokenizer, models

from benchmarks.gpu.engines import PEER_SETTINGS, ours, peer
from benchmarks.gpu.limit import Card
from benchmarks.serving.workloads import HEADLINE, WORKLOADS, Workload

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def save_model(folder: Path, config) -> None:
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))


def run(engine, workload: Workload, vocabulary: int, random: Random) -> float:
    """The seconds from the first request to the last reply. A client sends its next turn on each reply."""
    queue = workload.build(lambda tokens: random.choices(range(vocabulary), k=tokens), random)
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


def measure(label: str, opened, names: list[str], vocabulary: int, repeat: int) -> list[float]:
    """Each workload's best run. One more comes first, in which kernels compile and graphs are captured."""
    random = Random(0)
    with opened as engine:
        runs = [
            [run(engine, WORKLOADS[name], vocabulary, random) for _ in range(repeat + 1)] for name in names
        ]
    best = [min(seconds[1:]) for seconds in runs]
    row(label, best)
    return best


def row(label: str, values, form: str = "{:.3f}") -> None:
    click.echo(f"| {label} | {' | '.join(map(form.format, values))} |")


@click.command(help=__doc__)
@click.option(
    "--workload", "-w", "names", multiple=True, type=click.Choice(list(WORKLOADS)), default=list(HEADLINE)
)
@click.option("--peer", "settings", multiple=True, type=click.Choice(list(PEER_SETTINGS)))
@click.option("--repeat", default=2, help="Timed runs of each workload.")
def main(names: list[str], settings: list[str], repeat: int) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("this benchmark needs a CUDA device")
    transformers.logging.disable_progress_bar()
    card, config = Card.measure(), transformers.LlamaConfig(**LLAMA_8B)
    click.echo(f"{card}; torch {torch.__version__}, transformers {transformers.__version__}\n")
    row("Seconds", names, "{}")
    click.echo("|---" * (len(names) + 1) + "|")
    with TemporaryDirectory() as folder:
        save_model(Path(folder), config)
        own = measure("reprefix", ours(folder), names, config.vocab_size, repeat)
        peers = [
            measure(f"Transformers, {name}", peer(folder, name), names, config.vocab_size, repeat)
            for name in settings or PEER_SETTINGS
        ]
    best, limits = torch.tensor(peers).amin(0), [card.limit(config, WORKLOADS[name]) for name in names]
    row("The card's limit", limits)
    row("reprefix over the best of Transformers", best / torch.tensor(own), "{:.2f}x")
    row("The limit over the best of Transformers", best / torch.tensor(limits), "{:.2f}x")


if __name__ == "__main__":
    main()

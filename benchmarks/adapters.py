"""What adapters cost: python -m benchmarks.adapters [--repeat N]

Each case runs prompts of 64 tokens that share nothing, for 32 tokens each. The cases take turns.
"""

import time
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory

import click

from reprefix import Engine
from tests.engine.tiny import save_adapter

CASES = {"loaded, unused": [None], "one adapter": ["a"], "two and the base, mixed": ["a", None, "b"]}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--rank", default=16)
@click.option("--repeat", default=5)
def main(model: str, rank: int, repeat: int) -> None:
    with TemporaryDirectory() as folder:
        adapter = save_adapter(Path(folder), model, r=rank)
        bare, loaded = Engine(model), Engine(model, adapters={"a": adapter, "b": adapter})
    cases = [(bare, [None]), *((loaded, names) for names in CASES.values())]
    random = Random(0)

    def seconds(engine: Engine, names: list[str | None], count: int) -> float:
        prompts = [[random.randrange(1000, 9000) for _ in range(64)] for _ in range(count)]
        settings = {"max_tokens": 32, "temperature": 0, "ignore_eos": True, "progress": False}
        start = time.perf_counter()
        engine.generate(prompts, adapter=(names * count)[:count], **settings)
        return time.perf_counter() - start

    click.echo(f"| Seconds | no adapters | {' | '.join(CASES)} |\n{'|---' * (len(CASES) + 2)}|")
    for count in (1, 6):
        rounds = [[seconds(*case, count) for case in cases] for _ in range(repeat)]
        click.echo(
            f"| {count} at once | {' | '.join(f'{median(it):.3f}' for it in zip(*rounds, strict=True))} |"
        )


if __name__ == "__main__":
    main()

"""Damages a cache folder at random and starts an engine on it, whose logits must stay what they were.

python -m benchmarks.disk_fuzz [--seconds N] [--seed N]
"""

import logging
import shutil
import time
from collections import Counter
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import click
import msgspec
import torch
import transformers

from reprefix.engine.disk import entries
from reprefix.engine.job import Lease
from tests.engine.tiny import SMALLEST, Rig, prompt, save_model

TEXT = prompt(1100)
_ODD_VALUES = (
    None,
    True,
    -1,
    2**64 - 1,
    float("nan"),
    float("inf"),
    "",
    b"\xff",
    [],
    [2**63],
    [-(2**63)],
    {},
)


class Bench:
    def __init__(self, folder: Path) -> None:
        self._model = save_model(folder / "model", "llama", **SMALLEST)
        self._whole, self._damaged = folder / "whole", folder / "damaged"
        rig = self._start(self._whole)
        leases = (Lease(70, 86400), Lease(200, 86400, "named"))
        self._expected = rig.rows(rig.run(TEXT, {"leases": leases}, max_tokens=1))
        rig.core.flush()

    def trial(self, random: Random) -> int:
        """Returns the tokens that were still cached."""
        shutil.copytree(self._whole, self._damaged)
        for _ in range(random.randint(1, 4)):
            files = sorted(path for path in self._damaged.rglob("*") if path.is_file())
            leases = [path for path in files if path.suffix == ".lease"]
            if leases and random.random() < 0.4:
                _forge(random.choice(leases), random)
            else:
                _damage(random.choice(files), random.choice(files), random)
        rig = self._start(self._damaged)
        ticket = rig.run(TEXT, max_tokens=1)
        rig.core.flush()
        torch.testing.assert_close(rig.rows(ticket), self._expected, atol=1e-4, rtol=0)
        shutil.rmtree(self._damaged)
        return rig.cached(ticket)

    def _start(self, root: Path) -> Rig:
        return Rig(self._model, cache_dir=root, device="cpu", dtype="float32")


def _mutated(data: bytes, random: Random) -> bytes:
    at = random.randrange(random.choice((64, len(data))) + 1)
    noise = random.randbytes(random.choice((1, 1, 8, 4096)))
    start, rest = data[:at], data[at + len(noise) :]
    return random.choice(
        (start + noise + rest, start + bytes(len(noise)) + rest, start + rest, start, data + noise)
    )


def _damage(path: Path, other: Path, random: Random) -> None:
    match random.randrange(8):
        case 0:
            path.unlink()
        case 1:
            path.write_bytes(other.read_bytes())
        case 2:
            path.unlink()
            path.mkdir()
        case _:
            path.write_bytes(_mutated(path.read_bytes(), random))


def _forge(path: Path, random: Random) -> None:
    """A wrong record under a right checksum, so that the decoder gets to see it."""
    payload = path.read_bytes()[entries.HEADER_BYTES :]
    try:
        record = dict(msgspec.msgpack.decode(payload))
        changed = msgspec.msgpack.encode(record | {random.choice(list(record)): random.choice(_ODD_VALUES)})
    except (msgspec.DecodeError, TypeError, ValueError, IndexError):  # it was damaged already
        changed = payload
    path.unlink()
    entries.write(path, path.name, memoryview(random.choice((changed, _mutated(payload, random)))))


@click.command(help=__doc__)
@click.option("--seconds", default=60)
@click.option("--seed", default=0)
def main(seconds: int, seed: int) -> None:
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as folder:
        bench, random, cached = Bench(Path(folder)), Random(seed), Counter()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            cached[bench.trial(random)] += 1
    click.echo(f"{cached.total()} trials, all right; {cached[max(cached)]} kept their whole prefix")


if __name__ == "__main__":
    main()

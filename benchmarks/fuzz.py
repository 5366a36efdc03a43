"""Feeds mutated inputs to the parsers, which may answer with nothing but our own errors.

python -m benchmarks.fuzz [--seconds N] [--seed N] [TARGET ...]

To fuzz another parser, add a `Target` to `TARGETS`.
"""

import argparse
import contextlib
import copy
import gzip
import json
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from reprefix import formats
from reprefix.chat.reply import Began, Delta, Ended
from reprefix.chat.usage import Usage
from reprefix.errors import ReprefixError
from reprefix.formats.segments import TTLS
from reprefix.formats.serving import APIS, caches
from reprefix.logs.reading import Logs, reread
from tests.formats.bodies import URLS
from tests.formats.seeds import REPLIES, REQUESTS
from tests.logs.records import EVERY_RECORD
from tests.templates.models import SMOL, VISION, real

ODD_VALUES = [
    *(None, True, False, 0, -1, 2**63, 10**400, 1e308, -0.5, float("nan"), float("inf")),
    *(
        "",
        " ",
        "\0",
        "\ud83d",
        "²",
        "9" * 5000,
        "{",
        "[1]",
        "{}",
        "1h",
        "é" * 300,
        "9999-12-31T23:59:59-23:59",
    ),
    *([], [[]], [None], [{}], [""], [1], {}, {"": {}}, {"type": []}, {"type": "text"}),
]
ODD_BYTES = [
    b"\n",
    b"\r\n",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b'"',
    b"\\",
    b"{",
    b"[" * 3000,
    b"]",
    b",",
    b"1e999",
]


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes], object]
    seeds: list  # JSON values
    frame: Callable[[list[bytes]], bytes] = lambda values: values[0]  # makes one input of a few encoded seeds


def places(node):
    """Every container in a value, with each of its keys."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def mutated(seeds, rng):
    """A seed with a few values dropped, replaced by odd ones, or grafted from another seed."""
    value = json.loads(json.dumps(rng.choice(seeds)))
    for _ in range(rng.randint(0, 3)):
        if not (found := list(places(value))):
            break
        node, key = rng.choice(found)
        donor, name = rng.choice(list(places(rng.choice(seeds))))
        match rng.randrange(5):
            case 0:
                del node[key]
            case 1 | 2:
                node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
            case 3:
                node[key] = copy.deepcopy(donor[name])
            case 4:
                node[str(name) if isinstance(node, dict) else key] = copy.deepcopy(donor[name])
    return json.dumps(value, indent=rng.choice([None] * 9 + [1])).encode()


def damaged(raw, rng):
    at = rng.randrange(len(raw) + 1)
    return rng.choice([raw[:at], raw[at:], raw[:at] + rng.choice(ODD_BYTES) + raw[at:]])


def parse_and_mark(raw):
    body = formats.decode(raw)
    formats.detect("", body)
    for name, form in formats.FORMATS.items():
        with contextlib.suppress(ReprefixError):
            request = form.parse(body, URLS[name])
            for segment in request.segments:
                assert segment.path and segment.identity
            markable = [index for index, segment in enumerate(request.segments) if segment.markable]
            ttls_s = {index: min(TTLS[form.marker_style].values()) for index in markable}
            formats.encode(form.parse(formats.mark(request, ttls_s)).body)
            formats.check_markers(request)


def serve(raw):
    body = formats.decode(raw)
    for name, api in APIS.items():
        with contextlib.suppress(ReprefixError):
            api.read_count(body, URLS[name])
            reply = api.reply(api.read(body, URLS[name]), body, URLS[name], 0)
            for event in (Began(Usage(fresh=1)), Delta(0, "text", "a"), Ended(0, "end", 1)):
                reply.add(event)
            reply.close()
    with contextlib.suppress(ReprefixError):
        caches.describe("name", "model", "", 0, 0, caches.read_cache(body, 0).expires, 1)
    caches.read_expiry(body, 0)


def render(raw):
    body, model = formats.decode(raw), real((SMOL, VISION)[len(raw) % 2])
    for name, api in APIS.items():
        with contextlib.suppress(ReprefixError):
            generation = api.read(body, URLS[name])
            rendered = model.template.render(generation)
            assert all(0 < length <= len(rendered.tokens) for length, _ in rendered.marks)
            assert model.template.render_start(generation).images == rendered.images


def meter(raw):
    reading = formats.Meter()
    for start in range(0, len(raw), 97):
        reading.feed(raw[start : start + 97])
    usage = reading.receipt.usage
    assert usage is None or min(usage.fresh, usage.read or 0, usage.all_written) >= 0


def read_log(raw):
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder) / "log").write_bytes(gzip.compress(raw)[:-9] if len(raw) % 7 == 0 else raw)
        with Logs([log]) as logs:
            for entry in logs.collect(lambda entry: entry):
                assert not entry.request or len(reread(entry.origin).segments) == len(entry.request.segments)
    tally = logs.tally
    assert tally.records == tally.entries + tally.merged + tally.bad + tally.skipped.total()


TARGETS = {
    "requests": Target(parse_and_mark, REQUESTS),
    "serving": Target(serve, REQUESTS),
    "templates": Target(render, REQUESTS),
    "replies": Target(meter, REPLIES),
    "streams": Target(meter, REPLIES, lambda values: b"".join(b"data: %b\n\n" % value for value in values)),
    "logs": Target(read_log, EVERY_RECORD, b"\n".join),
}


def try_once(target, seed):
    """Run the input that this seed makes. Anything that it raises is a fault."""
    rng = random.Random(seed)
    raw = target.frame([mutated(target.seeds, rng) for _ in range(3)])
    with contextlib.suppress(ReprefixError):
        target.run(damaged(raw, rng) if rng.random() < 0.15 else raw)


def fuzz(name, seconds, first_seed):
    faults, seed, end = set(), first_seed, time.monotonic() + seconds
    while time.monotonic() < end:
        try:
            try_once(TARGETS[name], seed)
        except Exception as error:
            if (place := traceback.extract_tb(error.__traceback__)[-1][:2]) not in faults:
                faults.add(place)
                print(f"{name}, seed {seed}:", *traceback.format_exception(error, limit=-3), file=sys.stderr)
        seed += 1
    print(f"{name}: {seed - first_seed:,} inputs, {len(faults)} faults")
    return len(faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default"
    )
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first input")
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no such target: {', '.join(unknown)}")
    sys.exit(sum(fuzz(name, options.seconds, options.seed) for name in options.targets or TARGETS) > 0)


if __name__ == "__main__":
    main()

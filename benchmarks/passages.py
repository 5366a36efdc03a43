"""The share of retrieved passages' tokens that a prefix cache reuses, under each order.

python -m benchmarks.passages [DATA_FOLDER]
"""

import os
import sys
from pathlib import Path

from benchmarks.traffic import read_lines
from reprefix.plan.capacity import Blocks, replay
from reprefix.prompt import PassageOrder


def retrievals(data):
    """RAGPulse has ids and lengths but no text, so a passage here is its id at one character a token."""
    for row in read_lines(data / "traces/ragpulse.jsonl.gz"):
        pairs = zip(row["hash_ids"]["passages_ids"], row["token_lengths"]["passages_ids"], strict=True)
        yield [f"{name}.".ljust(length) for name, length in pairs]


def reuse(requests, arrange):
    orders = ((arrange(passages), sum(map(len, passages))) for passages in requests)
    return replay([Blocks(None, order, list(map(len, order)), sent) for order, sent in orders]).hit_rate


def measure(data):
    requests, order = list(retrievals(data)), PassageOrder()
    return {
        "as retrieved": reuse(requests, list),
        "sorted (the default)": reuse(requests, lambda passages: sorted(set(passages))),
        "PassageOrder": reuse(requests, lambda passages: order.arrange(passages)[0]),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(os.environ["REPREFIX_TEST_DATA"], "data")
    for name, share in measure(folder).items():
        print(f"{name:22}{share:.3f}")

"""How often the model of each provider's cache predicts what real recordings report."""

import argparse
import json
import os
from collections import defaultdict
from pathlib import Path

from reprefix.audit.analysis import audit

TOLERANCE = 0.1  # of the prompt


def agreements(data):
    """For each provider, a (cold, agrees, row) for each exchange that reports its reads.

    A cold recording starts with an empty cache and shows all of its input.
    """
    found = defaultdict(list)
    for folder in (data / "recordings", data / "logs" / "requests"):
        for recording in map(json.loads, (folder / "index.jsonl").read_text(encoding="utf-8").splitlines()):
            cold = not recording["starts_warm"] and not recording["hidden_input"]
            provider = recording["file"].rpartition("/")[0] or f"{recording['apis'][0]}, agents' logs"
            for row in audit([folder / recording["file"]]).requests:
                if row.read_tokens is not None:
                    error = abs((row.predicted_read_tokens or 0) - row.read_tokens)
                    agrees = error <= TOLERANCE * row.prompt_tokens
                    found[provider].append((cold, agrees, row))
    return found


def share(agreed):
    return f"{sum(agreed)} of {len(agreed)} ({sum(agreed) / len(agreed):.0%})" if agreed else "none"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("REPREFIX_TEST_DATA"))
    parser.add_argument("--list", action="store_true", help="name the cold exchanges that disagree")
    options = parser.parse_args()
    print("| Recordings | Cold, with all input shown | All |\n|---|---|---|")
    for provider, results in sorted(agreements(options.data / "data").items()):
        cold = [agrees for is_cold, agrees, _ in results if is_cold]
        print(f"| {provider} | {share(cold)} | {share([agrees for _, agrees, _ in results])} |")
        for row in (row for is_cold, agrees, row in results if options.list and is_cold and not agrees):
            counts = f"{row.predicted_read_tokens} predicted, {row.read_tokens} read of {row.prompt_tokens}"
            print(f"    {Path(row.file).name}:{row.line} {row.model}: {counts}")


if __name__ == "__main__":
    main()

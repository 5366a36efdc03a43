"""How long each light command takes from start to exit, and the whole capacity curve of a real trace.

python -m benchmarks.startup [DATA_FOLDER]
"""

import gzip
import os
import statistics
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

LINES = (
    "--help",
    "plan --help",
    "plan memory --layers 32 --kv-heads 8 --head-dim 128",
    "plan memory HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "plan cost --model claude-sonnet-4-5 --prefix-tokens 3k --requests-per-day 50k",
)


def seconds(arguments, scratch, runs=5):
    """The median. A first run, not counted, compiles the bytecode as installing a wheel does."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": scratch}
    command, times = [Path(sys.executable).with_name("reprefix"), *arguments], []
    for _ in range(1 + runs):
        start = time.perf_counter()
        subprocess.run(command, env=environment, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(os.environ["REPREFIX_TEST_DATA"], "data")
    trace = folder / "traces/mooncake-conversation.jsonl.gz"
    with TemporaryDirectory() as scratch, gzip.open(trace) as rows:
        (short := Path(scratch, "ten-requests.jsonl")).write_bytes(b"".join(islice(rows, 10)))
        for line in LINES:
            print(f"{seconds(line.split(), scratch):6.2f} s  {line}")
        for path in (short, trace):
            print(f"{seconds(['plan', 'capacity', path], scratch):6.2f} s  plan capacity {path.name}")

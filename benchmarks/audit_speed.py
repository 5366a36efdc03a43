"""The audit's CPU time and peak memory, beside `json.loads` on each line of the same log."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.audit_logs import Logs


def loads_cpu_s(paths):
    start = time.process_time()
    for path in paths:
        with path.open(encoding="utf-8") as lines:
            for line in lines:
                json.loads(line)
    return time.process_time() - start


def audit(folder):
    """CPU seconds, wall seconds and peak megabytes of the whole command, start-up included."""
    start = time.monotonic()
    command = [sys.executable, "-m", "reprefix", "audit", str(folder)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return used.ru_utime + used.ru_stime, time.monotonic() - start, used.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=Logs.SHAPES)
    parser.add_argument("--data", type=Path, default=os.environ.get("REPREFIX_TEST_DATA"))
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument(
        "--files", type=int, default=1, help="with several, only the wall time covers the workers"
    )
    parser.add_argument("--folder", type=Path, help="keep the logs here, and use them again")
    options = parser.parse_args()
    logs = Logs(options.data / "data")
    print("| Log | json.loads, s | Audit CPU, s | Ratio | Wall, s | Peak, MB |\n|---|---|---|---|---|---|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.folder or Path(temporary)) / f"{shape}-{options.megabytes}-{options.files}"
            paths = [folder / f"{number}.jsonl" for number in range(options.files)]
            if not folder.exists():
                folder.mkdir(parents=True)
                for path in paths:
                    logs.write(shape, path, options.megabytes * 1_000_000 // options.files)
            baseline, (cpu, wall, peak) = loads_cpu_s(paths), audit(folder)
        print(
            f"| {shape} | {baseline:.2f} | {cpu:.2f} | {cpu / baseline:.1f} | {wall:.1f} | {peak:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

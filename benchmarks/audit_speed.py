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


def audit(path, bytecode):
    """CPU seconds, wall seconds and peak megabytes of the whole command, start-up included."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    start = time.monotonic()
    command = [sys.executable, "-m", "reprefix", "audit", str(path)]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0
    return used.ru_utime + used.ru_stime, time.monotonic() - start, used.ru_maxrss / 1000


def written(logs, shape, root, megabytes, files):
    """The files of one log, which are made unless an earlier run left them."""
    folder = root / f"{shape}-{megabytes}-{files}"
    paths = [folder / f"{number}.jsonl" for number in range(files)]
    if not folder.exists():
        folder.mkdir(parents=True)
        logs.write(shape, paths, megabytes * 1_000_000 // files)
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=Logs.SHAPES)
    parser.add_argument("--data", type=Path, default=os.environ.get("REPREFIX_TEST_DATA"))
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument(
        "--files", type=int, default=1, help="with several, only wall time covers the workers"
    )
    parser.add_argument("--runs", type=int, default=3, help="of each side, of which the fastest counts")
    parser.add_argument("--folder", type=Path, help="keep the logs here, and use them again")
    options = parser.parse_args()
    logs = Logs(options.data / "data")
    print("| Log | json.loads, s | Audit CPU, s | Ratio | Wall, s | Peak, MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        root = options.folder or Path(temporary)
        # An installed package has its bytecode, which this first run compiles.
        audit(written(logs, "conversations", root, 1, 1)[0], root / "bytecode")
        for shape in options.shapes:
            paths = written(logs, shape, root, options.megabytes, options.files)
            runs = [
                (loads_cpu_s(paths), audit(paths[0].parent, root / "bytecode")) for _ in range(options.runs)
            ]
            baseline, (cpu, wall, peak) = map(min, zip(*runs, strict=True))
            figures = f"{baseline:.2f} | {cpu:.2f} | {cpu / baseline:.1f} | {wall:.1f} | {peak:.0f}"
            print(f"| {shape} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

"""`reprefix serve` as a user starts it, in a process of its own, and prose to send to it."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = " ".join(" ".join(topics.values()).split())  # Python's manual


@dataclass(frozen=True)
class Served:
    url: str
    ready_s: float
    capacity_tokens: int
    process: psutil.Process

    @property
    def resident_bytes(self) -> int:
        return self.process.memory_info().rss


@contextmanager
def served(model: str = MODEL, *options: str) -> Iterator[Served]:
    """Fails unless the server also stops cleanly, without having printed a traceback."""
    command = [sys.executable, "-m", "reprefix", "serve", model, "--port", "0", *options]
    with tempfile.NamedTemporaryFile() as file:
        output, start = Path(file.name), time.monotonic()
        with subprocess.Popen(command, stdout=file, stderr=file) as process:
            try:
                while not (url := re.search(r"Listening on (\S+) ", said := output.read_text())):
                    assert process.poll() is None, said
                    time.sleep(0.02)
                capacity = int(re.search(r"cache of ([\d,]+) tokens", said)[1].replace(",", ""))
                yield Served(url[1], time.monotonic() - start, capacity, psutil.Process(process.pid))
            finally:
                process.terminate()
        assert process.returncode == 0 and "Traceback" not in output.read_text(), output.read_text()

"""The race against computing, and `reprefix cache`."""

import json
import subprocess
import sys

from click.testing import CliRunner

from reprefix.cli import main
from reprefix.engine.disk.pace import PAUSE_S, Pace
from reprefix.engine.disk.store import Store
from reprefix.server.shelf import Shelf


def test_a_disk_that_loses_a_race_is_tried_again_later():
    now = 0.0
    pace = Pace(lambda: now)
    pace.observe(640, 1.0)
    pace.observe(1, 1000)

    def pages_read(page_s):
        nonlocal now
        is_ahead, pages = pace.race(), 0
        while pages < 50 and is_ahead():
            pages, now = pages + 1, now + page_s
        return pages

    assert [pages_read(page_s) for page_s in (0.09, 0.17, 0.01)] == [50, 2, 0]
    now += PAUSE_S
    assert pages_read(0.01) == 50


def test_the_command_shows_and_clears_only_what_is_ours(tmp_path):
    def cache(*options):
        result = CliRunner().invoke(main, ["cache", str(tmp_path), *options])
        assert result.exit_code == 0, result.output
        return json.loads(result.output) if "--json" in options else result.output

    for digit, about in (("a", "org/Small"), ("b", "org/Large\x1b")):
        store = Store(tmp_path, digit * 16, about, None)
        store.write(digit * 64 + ".page", memoryview(bytes(4096)))
    store.write("c" * 64 + ".lease", memoryview(b"x"))
    Shelf(tmp_path / "named")["tenant.1.about"] = b"{}"
    foreign = [tmp_path / name for name in ("notes", "named/notes", "kv/notes")]
    for path in foreign:
        path.write_text("mine")
    report = cache("--json")
    assert [(row["pages"], row["leases"], row["bytes"]) for row in report["models"]] == [
        (1, 0, 8192),
        (1, 1, 12289),
    ]
    assert "org/Large\n" in cache() and "named caches: 1" in cache()
    assert "Removed 8 KiB" in cache("--clear", "--model", "small")
    assert [row["id"] for row in cache("--json")["models"]] == ["b" * 16]
    cache("--clear")
    assert "Nothing found" in cache()
    assert all(path.exists() for path in foreign)


def test_the_command_needs_nothing_of_the_engine_extra():
    script = "import sys, reprefix.cli.cache; assert not {'torch', 'numpy', 'xxhash'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)

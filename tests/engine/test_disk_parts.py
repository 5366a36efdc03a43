"""The stored format, the race against computing, and `reprefix cache`."""

import json
import subprocess
import sys

import msgspec
from click.testing import CliRunner

from reprefix.cli import main
from reprefix.engine.cache import Namespace
from reprefix.engine.disk import entries
from reprefix.engine.disk.leases import Record, decode_record
from reprefix.engine.disk.names import Names
from reprefix.engine.disk.pace import PAUSE_S, Pace
from reprefix.engine.disk.store import Store
from reprefix.server.shelf import Shelf


def test_version_1_stays_as_it_is(tmp_path):
    """What users have stored must open in every later release."""
    for name in ("config.json", "model.safetensors", "adapter_model.safetensors"):
        (tmp_path / name).write_text(name)
    names, namespace = Names(tmp_path, "layout", {"a": tmp_path}), Namespace("tenant", "salt", "a")
    found = [names.folder, *names.pages(namespace, range(-1, 70)), names.lease(namespace, [1], 60, "n")]
    assert [name[:16] for name in found] == [
        "e09b0be3bdecf3c1",
        "55626e4fa37cc8e0",
        "9ac1850ce78c849e",
        "4fec80e6197af4ec",
    ]
    entries.write(tmp_path / "entry", "name", memoryview(b"payload"))
    header = b"reprefix-kv 1 3fb59bbdb05f295354e938e4761b5861\n"
    assert (tmp_path / "entry").read_bytes() == header.ljust(4096, b"\0") + b"payload"
    fields = {"tenant": "tenant", "salt": "salt", "adapter": "a"}
    record = {"namespace": fields, "tokens": [1, -2], "ttl_s": 60.0, "name": None, "expires_at": 9.0}
    assert decode_record(msgspec.msgpack.encode(record)) == Record(namespace, (1, -2), 60, None, 9)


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

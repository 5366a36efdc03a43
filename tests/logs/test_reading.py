import gzip
import io
import json
import sys
from operator import attrgetter
from pathlib import Path

import pytest

from reprefix.errors import InvalidInputError
from reprefix.logs import reading
from reprefix.logs.reading import Logs, agent_folders, reread
from tests.formats.bodies import body
from tests.logs.records import START, exchange, har_entry, lines, read, write

RECORDS = [exchange(time=START + second, template=f"é{second}") for second in range(3)]
CLEAN = lines(*RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        ("\r\n" + CLEAN.replace("\n", "\r\n\r\n")).encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("\n", "").encode(),
        CLEAN.replace("\n", ",\n").encode(),
        "".join(f"2026-12-01T09:00:00.000Z {line}\n" for line in CLEAN.splitlines()).encode(),
        json.dumps(RECORDS).encode(),
        json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
        "".join(json.dumps(record, indent="\t") for record in RECORDS).encode(),
        json.dumps({"data": RECORDS}).encode(),
        gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),
        b"".join(gzip.compress(line.encode(), mtime=0) for line in CLEAN.splitlines(keepends=True)),
    ],
    ids=[
        *("bom", "crlf and blank lines", "no last newline", "back to back", "commas", "time prefix", "list"),
        *("indented list", "indented objects", "page", "gzip", "gzip members"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    entries, tally = read(tmp_path / "log")
    assert [(entry.template, entry.request.body) for entry in entries] == [
        (f"é{n}", body("anthropic")) for n in range(3)
    ]
    assert len({entry.origin.line for entry in entries}) == 3
    assert not tally.problems


def test_a_list_longer_than_one_read_is_whole(tmp_path):
    big = exchange(request=body("anthropic", system="x" * 700_000))
    (tmp_path / "log").write_text(json.dumps([big] * 4, indent=1))
    assert len(read(tmp_path / "log")[0]) == 4


@pytest.mark.parametrize(
    "time",
    [
        *(
            "2026-12-01T10:00:00+01:00",
            "2026-12-01 09:00:00",
            "2026-12-01t09:00:00z",
            "2026-12-01 09:00:00 UTC",
        ),
        *("Tue, 01 Dec 2026 09:00:00 GMT", START, START * 1000, START * 10**6, str(START * 10**9)),
    ],
)
def test_times_in_any_plain_spelling(tmp_path, time):
    assert read(write(tmp_path / "log", exchange(time=time)))[0][0].start == START


def test_bad_lines_are_named_and_the_rest_is_read(tmp_path):
    bad = ["oops", CLEAN[:50], "[" * 100_000, '{"a": 1}', "9" * 5000 + "x"]
    bad += lines(exchange(time="01/02/2026"), exchange(request={"messages": 3})).splitlines()
    (log := tmp_path / "log").write_bytes(
        "\n".join([CLEAN.strip(), *bad, ""]).encode() + b'"\xff"\n' + CLEAN.encode()
    )
    entries, tally = read(log)
    assert (len(entries), tally.bad) == (6, 8)
    assert [problem.removeprefix(f"{log}:") for problem in tally.problems] == [
        "4: not JSON (Expecting value)",
        "5: cut short",
        "6: nested too deeply",
        "7: not a record of any known log",
        "8: a number is too long",
        "9: the time '01/02/2026' is neither ISO 8601 nor a count since the epoch",
        "10: messages: must be a list",
        "11: not UTF-8 text",
    ]


def test_half_an_emoji_and_a_nan_do_not_lose_the_line(tmp_path):
    [entry], _ = read(
        write(tmp_path / "log", exchange(request=body("anthropic", system="a\ud83d"), ttft_s=float("nan")))
    )
    assert (entry.request.segments[1].text, entry.ttft_s) == ("a?", None)


def test_a_cut_gzip_gives_what_it_holds(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(CLEAN.encode() * 20)[:-12])
    entries, tally = read(tmp_path / "log")
    assert len(entries) > 50
    assert tally.unread_files == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"PAR1\0", "Parquet"),
        (b"a,b\n" * 50, "none of its 50 records"),
    ],
    ids=["utf-16", "parquet", "csv"],
)
def test_a_file_that_is_no_log_says_why_briefly(tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)
    entries, tally = read(tmp_path / "log")
    assert not entries
    assert cause in tally.problems[-1]
    assert len(tally.problems) <= 2


def test_a_missing_path_is_an_error(tmp_path):
    with pytest.raises(InvalidInputError, match="No such file"):
        Logs([tmp_path / "missing"])


def test_a_folder_is_read_once_and_in_order_of_start(tmp_path):
    (tmp_path / "inner").mkdir()
    write(tmp_path / "a.JSONL", RECORDS[2], RECORDS[0])
    (tmp_path / "inner" / "b.jsonl.gz").write_bytes(gzip.compress(lines(RECORDS[1]).encode()))
    (tmp_path / "notes.md").write_text("no log")
    entries, tally = read(tmp_path, tmp_path / "a.JSONL")
    assert [(Path(entry.origin.file).name, entry.origin.line) for entry in entries] == [
        ("a.JSONL", 2),
        ("b.jsonl.gz", 1),
        ("a.JSONL", 1),
    ]
    assert (tally.files, tally.other_files) == (2, 1)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert len(read("-")[0]) == 3


def first_hash(entry):
    return hash(entry.request.segments[0].identity), entry.origin


def test_workers_agree_on_hashes_and_report_every_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_PARALLEL_FROM_BYTES", 0)
    for name in "abcd":
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(CLEAN.encode()))
    progress = []
    with Logs([tmp_path]) as logs:
        hashes, origins = zip(*logs.collect(first_hash, progress.append), strict=True)
        assert all(reread(origin).body == body("anthropic") for origin in origins)
    assert (len(hashes), len(set(hashes)), sum(progress)) == (12, 1, logs.total_bytes)


def test_the_spool_holds_no_credentials_and_is_removed(tmp_path):
    with Logs([write(tmp_path / "a.har", {"log": {"entries": [har_entry()]}})]) as logs:
        [origin] = logs.collect(attrgetter("origin"))
        spool = Path(origin.store)
        assert b"SECRET" not in spool.read_bytes()
        assert spool.parent.stat().st_mode & 0o077 == 0
    assert not spool.parent.exists()


def test_a_log_that_changes_under_us_is_an_error(tmp_path):
    with Logs([log := write(tmp_path / "log", *RECORDS)]) as logs:
        origins = logs.collect(attrgetter("origin"))
        log.write_text("")
        with pytest.raises(InvalidInputError, match="changed"):
            reread(origins[1])


def test_the_agents_folders_are_those_that_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("CLAUDE_CONFIG_DIR", raising=False)
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "elsewhere"))
    folders = [tmp_path / ".claude" / "projects", tmp_path / "elsewhere" / "sessions"]
    for folder in folders:
        folder.mkdir(parents=True)
    assert agent_folders() == folders

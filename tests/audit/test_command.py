"""The command, its screen and its JSON."""

import gzip
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.audit_fuzz import TARGET
from benchmarks.fuzz import try_once
from reprefix.audit import report as fields
from reprefix.audit.progress import ProgressLine
from reprefix.cli.audit import command
from reprefix.diagnosis import TITLES
from reprefix.providers import Rules
from tests.audit import sample
from tests.audit.exchanges import Traffic, exchange, write
from tests.diagnosis.prompts import Prompt, prose, wire

BASE = Prompt()
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def morning(tmp_path_factory):
    return write(tmp_path_factory.mktemp("audit") / "morning.jsonl", sample.records())


def under(*systems, **fields):
    traffic = Traffic()
    for number, system in enumerate(systems):
        traffic.send(BASE.asking(number).but(system=(system,)), 10 * number, **fields)
    return traffic.records


@pytest.mark.parametrize("size", [(80, 24), (100, 30), (120, 50)])
def test_the_answer_fits_the_screen(run, morning, size):
    lines = run(morning, size=size).stdout.splitlines()
    assert len(lines) < size[1] and max(map(len, lines)) <= size[0]
    assert re.match(r"Spent \$[\d.]+ +Saved by caching \$[\d.]+ +Avoidable \$", lines[0])
    screen = " ".join(lines)
    assert all(part in screen for part in ("[volatile_text]", "system[0].text", "Fix:", "support-agent"))


def test_all_gives_each_template_in_full(run, morning):
    output = run(morning, "--all").stdout
    assert all(
        output.count(f"   {fact}:") == 3 for fact in ("Tokens", "Median prompt", "Pauses", "First token")
    )


def test_findings_are_ranked_and_grouped_across_templates(report, morning):
    findings = report(morning)["findings"]
    costs = [finding["avoidable_usd"] for finding in findings]
    assert costs == sorted(costs, reverse=True)
    assert len({(finding["cause"], finding["place"]) for finding in findings}) == len(findings)
    assert len(next(finding for finding in findings if finding["cause"] == "expired")["templates"]) == 2


def test_a_healthy_log_gets_a_few_lines(log, run):
    lines = run(log(under(*BASE.system * 30))).stdout.splitlines()
    assert len(lines) == 3 and "healthy" in lines[2]


def test_templates_are_found_without_labels(log, report):
    found = report(log(record | {"template": None} for record in sample.records()))
    assert sorted(template["requests"] for template in found["templates"]) == [20, 60, 80]
    assert "You review pull requests." in [template["name"] for template in found["templates"]]


def test_a_template_s_figures(log, report):
    traffic = Traffic()
    for number, at in enumerate((0, 10, 20, 420)):
        traffic.send(BASE.asking(number), at, ttft_s=2.0 if number in (0, 3) else 0.5)
    [template] = report(log(traffic.records))["templates"]
    read = traffic.records[1]["response"]["usage"]["cache_read_input_tokens"]
    assert template["read_tokens"] == pytest.approx(2 * read, rel=0.01)
    assert template["median_common_prefix_tokens"] == pytest.approx(read, rel=0.01)
    assert template["unread_written_tokens"] == pytest.approx(template["written_tokens"] - read, rel=0.01)
    assert (template["pause_s"]["median"], template["lifetime_s"], template["pauses_past_lifetime"]) == (
        10,
        300,
        1,
    )
    assert (template["hit_ttft_s"]["median"], template["miss_ttft_s"]["median"]) == (0.5, 2.0)


def test_near_identical_prompts_are_named_as_variants(log, report, run):
    tones = (
        "Keep every answer under two sentences.",
        "Explain each step at length.",
        "Use no jargon at all.",
    )
    path = log(under(*(f"Serve the airline's customers. {tone} {BASE.system[0]}" for tone in tones * 2)))
    [template] = report(path)["templates"]
    variants = template["variants"]
    assert (variants["count"], variants["common_start"]) == (3, len("Serve the airline's customers. "))
    assert variants["shared"] > 0.95 * variants["length"] and len(variants["differing_excerpts"]) == 3
    assert "Consolidate" in run(path).stdout


@pytest.mark.parametrize("options", [(), ("--all",)])
def test_logged_text_stays_text(log, run, options):
    hostile = "\x1b]0;title\x07\x9b2J\u202e\r[bold]"
    records = under(*(f"{hostile} 9:4{n} {BASE.system[0]}" for n in range(2)), template=hostile)
    records.append(exchange("self-hosted", BASE.but(model=hostile), 50, (10, 0)))
    output = run(log([*records, {"time": hostile, "prompt": "a"}], "\x1b[2J.jsonl"), *options).stdout
    assert output.replace("\n", "").isprintable() and "\\x1b]0;title" in output


@pytest.mark.parametrize("key", ["sk-ant-api03-" + "Zq8" * 30, "sk-" + "Zq8" * 7])
def test_a_key_in_a_prompt_reaches_no_report(log, run, tmp_path, key):
    path = log(under(*(f"Sign with {key} at 9:4{n}. {BASE.system[0]}" for n in range(2))))
    outputs = run(path, "--json", "--html", tmp_path / "page.html").stdout + run(path, "--all").stdout
    assert "[redacted]" in outputs and "Zq8" not in outputs + (tmp_path / "page.html").read_text()


def test_bad_lines_are_named_and_the_rest_is_audited(log, run):
    path = log(under(*BASE.system * 3))
    first, second, third = path.read_text().splitlines()
    path.write_text(f"{first}\noops\n{second}\n{third[:99]}")
    output = run(path, size=(120, 30)).stdout
    assert "2 requests" in output and "2 bad" in output
    assert "log.jsonl:2: not JSON" in output and "log.jsonl:4: cut short" in output


def test_lines_in_order_of_completion(log, report):
    rows = report(log(under(*(f"9:4{n} {BASE.system[0]}" for n in range(2)))[::-1]))["requests"]
    assert [(row["line"], row["cause"], row["earlier_line"]) for row in rows] == [
        (1, "volatile_text", 2),
        (2, None, None),
    ]


def test_gzip_through_a_pipe_needs_no_torch(morning, report):
    program = "import sys; sys.modules['torch'] = None; from reprefix.cli import main; main()"
    piped = subprocess.run(
        [sys.executable, "-c", program, "audit", "--json"],
        input=gzip.compress(morning.read_bytes(), 1),
        capture_output=True,
        check=True,
    )
    assert json.loads(piped.stdout)["summary"] == report(morning)["summary"]


def test_bare_prompts_get_a_prediction(log, report, run):
    path = log({"prompt": f"Ticket {n}234567. {BASE.system[0]} {prose(n, 99)}"} for n in range(3))
    assert [row["cause"] for row in report(path)["requests"]] == [None, "volatile_text", "volatile_text"]
    assert "Predicted hit rate 0.0%" in run(path).stdout


@pytest.mark.parametrize(("rate", "status"), [("0.4", 0), ("40%", 0), ("0.6", 1), ("60", 2), ("nan", 2)])
def test_fail_under(log, run, rate, status):
    assert run(log(under(*BASE.system * 2)), "--fail-under", rate).exit_code == status


def test_fail_under_holds_bare_bodies_to_the_prediction(log, run):
    result = run(log([wire("anthropic", BASE.but(marked=()))[1]] * 3), "--fail-under", "0.5")
    assert result.exit_code == 1 and "predicted hit rate is 0.00%" in result.stderr


def test_fail_under_does_not_pass_what_is_not_reported(log, run):
    result = run(log([{"prompt_tokens": 9}]), "--fail-under", "0")
    assert result.exit_code == 1 and "needs a hit rate" in result.stderr


def test_errors_name_their_cause(log, run, tmp_path):
    good = log([{"prompt": "a"}])
    for arguments, cause in (
        ([tmp_path / "absent"], "cannot read"),
        ([log([], "empty.jsonl")], "found no call"),
        ([good, "--html", good], "would overwrite the log"),
        ([good, "--html", tmp_path / "absent" / "page.html"], "cannot write"),
        ([good, "--provider", "acme"], "no rules named"),
        ([good, "--rules", good], "cannot read the rules"),
    ):
        result = run(*arguments)
        assert result.exit_code == 1 and cause in result.stderr


def test_with_no_path_it_finds_the_agents_logs(run, tmp_path):
    home = {"HOME": str(tmp_path), "CLAUDE_CONFIG_DIR": None, "CODEX_HOME": None}
    assert "No coding agent keeps logs here" in run(env=home).stderr
    (folder := tmp_path / ".claude" / "projects" / "app").mkdir(parents=True)
    write(folder / "session.jsonl", under(*BASE.system * 2))
    result = run(env=home)
    assert str(folder.parent) in result.stderr and "2 requests" in result.stdout


def test_a_rules_file_gives_a_price_and_a_capacity(log, report, tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text(
        '[[model]]\nmodels = "acme"\ncapacity_tokens = 5000\nusd_per_million = { input = 1, output = 2 }'
    )
    other = Prompt((prose("other", 20_000),), ())
    path = log(exchange("self-hosted", prompt, at) for at, prompt in enumerate((BASE, other, BASE)))
    assert report(path)["findings"] == []
    [finding] = report(path, "--rules", rules)["findings"]
    assert finding["cause"] == "evicted"
    assert finding["avoidable_usd"] == pytest.approx(finding["lost_tokens"] / 1e6)


def test_progress_appears_only_in_long_runs():
    now, stream = [0.0], io.StringIO()
    advance = ProgressLine(stream, lambda: now[0]).begin("Reading", 200)
    advance(50)
    now[0] = 60
    advance(50)
    assert stream.getvalue() == "Reading 50%\n"


def test_the_docs_name_every_option_cause_and_field():
    manual, rules = ((DOCS / name).read_text(encoding="utf-8") for name in ("audit.md", "providers.md"))
    options = [name for option in command.params for name in option.opts if name.startswith("--")]
    structs = [value for value in vars(fields).values() if hasattr(value, "__struct_fields__")]
    names = [*options, *TITLES, *(name for struct in structs for name in struct.__struct_fields__)]
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []
    assert [name for name in Rules.__struct_fields__ if f"`{name}`" not in rules] == []


def test_damaged_logs_raise_only_our_own_errors():
    for seed in range(100):
        try_once(TARGET, seed)

"""`reprefix proxy`, `warm` and `audit --forecast` as a user types them, in front of the mock."""

import asyncio
import json
import os
import re
import signal
import sys
from codecs import BOM_UTF8
from subprocess import PIPE, STDOUT

import anthropic
import openai
import pytest
from aiohttp import web
from click.testing import CliRunner
from google import genai

from benchmarks.mock.rig import direct, proxied
from benchmarks.spend import APIS
from benchmarks.traffic import CLAUDE, as_chat
from reprefix.cli import main
from reprefix.proxy import warming
from tests.proxy.support import ask, scripted, workloads

KEYS = ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from reprefix.cli import main; main()"


async def run(*arguments, **environment):
    environment = dict.fromkeys(KEYS) | environment
    return await asyncio.to_thread(CliRunner().invoke, main, list(map(str, arguments)), env=environment)


def write(path, *bodies):
    path.write_text("".join(f"{json.dumps(body)}\n" for body in bodies))
    return path


async def test_from_the_set_up_lines_to_the_summary_and_the_forecast(tmp_path, monkeypatch):
    log = tmp_path / "log.jsonl"
    async with direct() as rig:
        options = ("--port", "0", "--upstream", rig.url, "--repair", "--log", log)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", WITHOUT_TORCH, "proxy", *options, stdout=PIPE, stderr=STDOUT
        )
        try:
            printed = (
                await process.stdout.readuntil(b"\n\n") + await process.stdout.readuntil(b"\n\n")
            ).decode()
            for name, value in re.findall(r"([A-Z_]+)=(\S+)", printed):
                monkeypatch.setenv(name, value)
            assert os.environ["ENABLE_TOOL_SEARCH"] == "true"
            claude, gpt = anthropic.AsyncAnthropic(api_key="key"), openai.AsyncOpenAI(api_key="key")
            async with claude, gpt:
                assert claude.base_url.host == gpt.base_url.host == "127.0.0.1"
                for call in workloads().volatile_tail(10):
                    await claude.messages.create(**call.body)
                await asyncio.gather(
                    *(gpt.chat.completions.create(**as_chat(ask(f"{n}?"))) for n in range(5))
                )
            with genai.Client(api_key="key") as gemini:
                assert gemini._api_client._http_options.base_url.startswith(os.environ["ANTHROPIC_BASE_URL"])
            async with rig.session.get(f"{os.environ['ANTHROPIC_BASE_URL']}/metrics") as reply:
                assert 'reprefix_proxy_changes_total{change="repairs"} 9.0' in await reply.text()
        finally:
            process.send_signal(signal.SIGINT)
            summary = (await process.communicate())[0].decode()
    assert process.returncode == 0 and summary.startswith("15 requests") and "a net saving" in summary
    assert sum(bool(bill.read) for bill in rig.provider.bills) == 8 + 4
    report = json.loads((await run("audit", log, "--forecast", "--json")).stdout)
    costs = {each["name"]: each["input_tokens"] for each in report["forecast"]}
    assert costs["with repairs"] == pytest.approx(rig.provider.cost, rel=0.02)
    assert costs["default"] > 1.5 * costs["with repairs"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--hold-back", "-1"), "zero or more"),
        (("--keep-warm", "nan"), "zero or more"),
        (("--provider", "acme"), "no rules named 'acme'"),
        (("--upstream", "localhost:8000"), "an upstream is a URL"),
        (("--log", "/no/such/folder/log"), "cannot write the log"),
    ],
)
async def test_a_bad_option_is_named(options, message):
    result = await run("proxy", "--port", "0", "--upstream", "http://127.0.0.1:9", *options)
    assert result.exit_code and message in result.output


@pytest.mark.parametrize("convert", APIS.values(), ids=APIS)
async def test_a_warmed_prompt_is_read_by_the_first_user_of_the_proxy(tmp_path, convert):
    async with proxied() as rig:
        file = write(
            tmp_path / "prompts.jsonl", convert(ask("x", stream=True)), convert(ask("x", stream=True))
        )
        result = await run("warm", file, "--upstream", rig.url, "--header", "Authorization: Bearer key")
        assert result.output == "line 1: 3,000 tokens, 3,000 written, 0 already warm\n"
        await rig.post(convert(ask("A real question?")))
    assert [bill.read for bill in rig.provider.bills] == [0, 3000]


async def test_warm_takes_a_pretty_file_from_windows_and_buys_the_hour(tmp_path):
    file = tmp_path / "prompt.json"
    file.write_bytes(BOM_UTF8 + json.dumps(ask(), indent=2).replace("\n", "\r\n").encode())
    async with direct() as rig:
        assert (await run("warm", file, "--upstream", rig.url, "--long")).exit_code == 0
    assert rig.provider.last_body["max_tokens"] == 0 and rig.provider.bills[0].written["1h"] >= 3000


async def test_warm_goes_on_past_a_failure_and_quotes_no_key(tmp_path):
    async def answer(request):
        return web.json_response({"error": {"message": "sk-secret is not valid"}}, status=401)

    thinking = ask(thinking={"type": "enabled", "budget_tokens": 2000})
    async with scripted(answer) as rig:
        file = write(tmp_path / "prompts.jsonl", thinking, ask())
        result = await run("warm", file, "--upstream", rig.url, ANTHROPIC_API_KEY="sk-secret")
    assert result.exit_code == 1 and [seen.headers["x-api-key"] for seen in rig.seen] == ["sk-secret"]
    assert all(words in result.output for words in ("thinking budget", "key was refused", "2 of 2"))
    assert "sk-secret" not in result.output


async def test_a_bad_line_refuses_the_file_before_anything_is_sent(tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text(f'{json.dumps(ask())}\n{{"model": "{CLAUDE}", \n')
    async with direct() as rig:
        result = await run("warm", file, "--upstream", rig.url)
    assert result.exit_code == 1 and "2" in result.output and not rig.provider.bills


@pytest.mark.parametrize(
    ("bodies", "options", "message"),
    [
        ([ask()], (), "set ANTHROPIC_API_KEY"),
        ([ask(), as_chat(ask())], ("--api-key", "key"), "several vendors"),
        ([as_chat(ask()) | {"model": "deepseek-chat"}], ("--api-key", "key"), "give --upstream"),
    ],
)
async def test_no_key_or_prompt_goes_to_the_wrong_vendor(tmp_path, monkeypatch, bodies, options, message):
    async with scripted() as rig:
        monkeypatch.setattr(warming, "Vendors", lambda session: warming.Origin(session, rig.url))
        result = await run("warm", write(tmp_path / "prompts.jsonl", *bodies), *options)
    assert message in result.output and not rig.seen

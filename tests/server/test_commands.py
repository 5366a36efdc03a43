"""`reprefix serve` and `reprefix demo`, as they are typed."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from click.testing import CliRunner

from reprefix.cli import main, serve
from reprefix.web.running import listen
from tests.server.running import MODEL, chat


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "needs --api-key"),
        (["--api-key", " "], "is empty"),
        (["--cache-memory", "lots"], "not a size"),
        (["--cache-dir-quota", "1GB"], "needs --cache-dir"),
        (["--lora", "nameless"], "NAME=PATH"),
        (["--log", "missing/log.jsonl"], "cannot write the log"),
        (["--warm", "missing.jsonl"], "missing.jsonl"),
        (["--warm", "bad.jsonl"], "bad.jsonl:1"),
        (["--port", "BUSY"], "is in use"),
    ],
)
def test_bad_options_fail_before_the_model_loads(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.jsonl").write_text(json.dumps(chat(temperature=9)))
    with listen("127.0.0.1", 0) as busy:
        options = [option.replace("BUSY", str(busy.getsockname()[1])) for option in options]
        result = CliRunner().invoke(main, ["serve", "--port", "0", *options])
    assert (result.exit_code != 0, cause in result.output, "Loading" in result.output) == (True, True, False)


@pytest.mark.skipif(not shutil.which("curl"), reason="the printed request is for curl")
def test_the_printed_request_works_and_a_signal_ends_streams_with_an_error():
    command = [sys.executable, "-m", "reprefix", "serve", MODEL, "--port", "0", "--cache-memory", "256MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            welcome = [process.stdout.readline() for _ in range(4)]
            pasted = subprocess.run("".join(welcome[2:]), shell=True, capture_output=True, check=True)
            assert json.loads(pasted.stdout)["choices"][0]["message"]["content"]
            body = chat(stream=True, max_tokens=8000, ignore_eos=True)
            url = f"{welcome[0].split()[2]}/v1/chat/completions"
            with requests.post(url, json=body, stream=True, timeout=60) as response:
                process.send_signal(signal.SIGTERM)
                assert "has stopped" in response.text.strip().splitlines()[-1]
            assert process.wait() == 0
        finally:
            process.kill()


def test_the_demo_hits_misses_and_hits_again():
    result = CliRunner().invoke(main, ["demo", MODEL])
    rows = [line.replace(",", "").split() for line in result.stdout.splitlines() if line.endswith(" ms")]
    assert [int(row[-3]) > 0.9 * int(row[-4]) for row in rows] == [False, True, False, True]


@pytest.mark.parametrize(
    "option", [name for each in serve.command.params for name in each.opts if "--" in name]
)
def test_each_option_is_in_the_docs(option):
    assert f"`{option}" in (Path(__file__).parents[2] / "docs/serve.md").read_text("utf-8")


@pytest.mark.parametrize("command", ["serve", "demo"])
@pytest.mark.parametrize("missing", ["tokenizers", "torch"])
def test_without_the_extra_the_error_names_it(command, missing):
    arguments = [command, "--port", "0"] if command == "serve" else [command]
    program = f"import sys; sys.modules[{missing!r}] = None; from reprefix.cli import main; main()"
    ended = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert ended.returncode == 1
    assert 'pip install ".[engine]"' in ended.stderr and "Traceback" not in ended.stderr

"""The Python in the README and in docs/prompts.md, run as written against loopback servers."""

import asyncio
import os
import re
import sys
from pathlib import Path

from benchmarks.mock.server import Provider, serving
from reprefix.testing import record
from tests.prompt.material import POLICY

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.M)


async def run(program, folder, **environment):
    (folder / "handbook.md").write_text(POLICY)
    (folder / "example.py").write_text(program, encoding="utf-8")
    process = await asyncio.create_subprocess_exec(
        sys.executable, "example.py", cwd=folder, env=os.environ | environment, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await process.communicate()
    assert process.returncode == 0
    return output.decode().splitlines()


async def test_the_readmes_second_question_reads_the_cache(tmp_path):
    async with serving(Provider().app()) as url:
        loopback = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "key", "no_proxy": "*"}
        lines = await run(examples("README.md")[0], tmp_path, **loopback)
    first, second = (int(line.split()[0]) for line in lines)
    assert first == 0
    assert second > len(POLICY) / 5


async def test_the_guide(tmp_path):
    program = "\n".join(examples("docs/prompts.md"))
    tests = re.findall(r"^def (test_\w+)", program, re.M)
    with record(replies=[("find_order", {"number": "1042"})]) as sent:
        await run("\n".join([program, *(f"{name}()" for name in tests)]), tmp_path)
    assert tests
    assert {request.format for request in sent} == {"anthropic", "chat", "responses", "gemini"}
    assert any(segment.kind == "tool_result" for request in sent for segment in request.segments)

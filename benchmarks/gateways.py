"""Starts a gateway as a process of its own, in front of a loopback upstream, and yields its URL and id."""

import asyncio
import json
import os
import secrets
import socket
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from benchmarks.traffic import CLAUDE

KEY = f"sk-{secrets.token_hex(24)}"  # that LiteLLM admits


@asynccontextmanager
async def running(command, health_path, environment=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ("--host", "127.0.0.1", "--port", str(port))
    process = await asyncio.create_subprocess_exec(
        *command, *address, env=os.environ | (environment or {}), stdout=asyncio.subprocess.DEVNULL
    )
    try:
        await _until_healthy(process, f"http://127.0.0.1:{port}{health_path}")
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _until_healthy(process, url):
    async with aiohttp.ClientSession() as session:
        while process.returncode is None:
            with suppress(aiohttp.ClientError):
                async with session.get(url):
                    return
            await asyncio.sleep(0.2)
    raise RuntimeError("the gateway did not start")


def reprefix(upstream, *options):
    return running((sys.executable, "-m", "reprefix", "proxy", "--upstream", upstream, *options), "/health")


@asynccontextmanager
async def litellm(executable, upstream, rust=False):
    """With its automatic caching on, its telemetry off, and nothing fetched from elsewhere."""
    model = {"model": f"anthropic/{CLAUDE}", "api_base": upstream, "api_key": "key"}
    config = {
        "model_list": [{"model_name": CLAUDE, "litellm_params": model}],
        "litellm_settings": {"enable_anthropic_prompt_caching": True, "telemetry": False},
    }
    offline = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    environment = {f"LITELLM_LOCAL_{name}": "True" for name in offline}
    environment |= {"LITELLM_RUST": str(int(rust)), "LITELLM_LOG": "ERROR", "HF_HUB_OFFLINE": "1"}
    environment |= {"LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_MASTER_KEY": KEY}
    with TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        await asyncio.to_thread(path.write_text, json.dumps(config))
        async with running((executable, "--config", str(path)), "/health/liveliness", environment) as started:
            yield started

"""`reprefix serve`."""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from reprefix.engine.options import DEFAULT_MODEL, EngineOptions
from reprefix.errors import InvalidInputError, needing
from reprefix.sizes import parse_bytes

_FILE = click.Path(dir_okay=False, path_type=Path)


def _adapters(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, path in (value.partition("=") for value in values):
        if not name or not path or name.lower() in map(str.lower, adapters):
            raise click.BadParameter("give each adapter as NAME=PATH, with a name of its own")
        adapters[name] = path
    return adapters


@click.command()
@click.argument("model", default=DEFAULT_MODEL)
@click.option("--host", default="127.0.0.1", help="Address to listen on. Beyond loopback it needs keys.")
@click.option(
    "--port", default=8000, type=click.IntRange(0, 65535), metavar="PORT", help="0 is any free one."
)
@click.option(
    "--api-key",
    "keys",
    multiple=True,
    envvar="REPREFIX_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="A key that may call, with a cache of its own. Repeatable.",
)
@click.option(
    "--cache-memory", type=parse_bytes, metavar="SIZE", help="Memory for the KV cache, such as 4GiB."
)
@click.option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Keep long prefixes and named caches here, across restarts.",
)
@click.option("--cache-dir-quota", type=parse_bytes, metavar="SIZE", help="Disk space for --cache-dir.")
@click.option(
    "--lora",
    "adapters",
    multiple=True,
    callback=_adapters,
    metavar="NAME=PATH",
    help="Serve a PEFT adapter as the model NAME. Repeatable.",
)
@click.option("--warm", type=_FILE, help="Compute and keep these requests at start: JSON lines, or a log.")
@click.option("--log", type=_FILE, help="Append a JSON line for each exchange, for `reprefix audit`.")
@click.option(
    "--dtype", default="auto", type=click.Choice(["auto", "bfloat16", "float32"]), help="Precision."
)
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
def command(
    host: str, port: int, keys: tuple[str, ...], warm: Path | None, log: Path | None, **engine: Any
) -> None:
    """Serve MODEL, a hub name or a folder, behind the OpenAI, Anthropic and Gemini APIs."""
    with needing("engine"):
        from reprefix.server.launch import ServerOptions, launch
    from reprefix.web.gate import is_loopback
    from reprefix.web.running import listen, run

    keys = tuple(key.strip() for key in keys)
    if not all(keys):
        raise InvalidInputError("--api-key is empty")
    if not keys and not is_loopback(host):
        raise InvalidInputError(f"listening on {host!r} needs --api-key or REPREFIX_API_KEY")
    if engine["cache_dir_quota"] is not None and engine["cache_dir"] is None:
        raise InvalidInputError("--cache-dir-quota needs --cache-dir")
    options = ServerOptions(EngineOptions(**engine), host=host, keys=keys, warm=warm, log=log)
    with listen(host, port) as listener, launch(options, _say) as app:
        run(app, listener, lambda url: click.echo(_welcome(url, options.engine.model, bool(keys))))


def _say(line: str) -> None:
    click.echo(line, err=True)


def _welcome(url: str, model: str, needs_key: bool) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}
    key = ' -H "authorization: Bearer YOUR_KEY"' if needs_key else ""
    return (
        f"Listening on {url} (base URL for OpenAI clients: {url}/v1). Try:\n\n"
        f'  curl {url}/v1/chat/completions -H "content-type: application/json"{key} \\\n'
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )

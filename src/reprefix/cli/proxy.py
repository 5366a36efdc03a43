"""`reprefix proxy`."""

import math
from pathlib import Path
from typing import Any

import click

_SET_UP = """\
Listening on {url}, forwarding to {upstream}. Keep your own keys, and set:

  Anthropic SDKs, Claude Code  export ANTHROPIC_BASE_URL={url} ENABLE_TOOL_SEARCH=true
  OpenAI SDKs                  export OPENAI_BASE_URL={url}/v1
  Codex                        codex -c openai_base_url={url}/v1
  Gemini SDKs, Gemini CLI      export GOOGLE_GEMINI_BASE_URL={url}
"""


def _amount(context: click.Context, option: click.Parameter, value: float) -> float:
    if not 0 <= value < math.inf:
        raise click.BadParameter("must be a number, zero or more")
    return value


@click.command()
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option(
    "--port", default=8787, type=click.IntRange(0, 65535), metavar="PORT", help="0 is any free one."
)
@click.option(
    "--upstream",
    "urls",
    multiple=True,
    metavar="URL",
    help="In place of each API's vendor. Repeat it for a fleet.",
)
@click.option(
    "--state",
    metavar="REDIS_URL",
    envvar="REPREFIX_STATE",
    show_envvar=True,
    help="Share routing, placement and the keep-warm budget with other proxies.",
)
@click.option(
    "--hold-back",
    "hold_back_s",
    default=5.0,
    callback=_amount,
    metavar="SECONDS",
    help="The longest that a request waits for another to write its prefix. 0 is never.",
)
@click.option(
    "--repair", is_flag=True, help="Steady the order of tools and keys, and split off volatile tails."
)
@click.option(
    "--keep-warm",
    "keep_warm_usd_per_day",
    default=0.0,
    callback=_amount,
    metavar="USD_PER_DAY",
    help="Ping entries that are likely to be used again, within this budget.",
)
@click.option("--provider", metavar="NAME", help="Whose caching rules apply, whatever the model is called.")
@click.option(
    "--rules",
    "rules_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file that amends the caching rules.",
)
@click.option(
    "--log",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Append a JSON line for each exchange, for `reprefix audit`.",
)
def command(
    host: str, port: int, urls: tuple[str, ...], log: Path | None, state: str | None, **options: Any
) -> None:
    """Forward the Anthropic, OpenAI and Gemini APIs, and make their caches hit."""
    from reprefix.proxy.app import build_app
    from reprefix.proxy.forwarding import Options
    from reprefix.proxy.launch import launch, tune_process
    from reprefix.web.running import listen, run

    def ready(url: str) -> None:
        tune_process()
        click.echo(_SET_UP.format(url=url, upstream=", ".join(urls) or "Anthropic, OpenAI and Gemini"))

    app = build_app(launch(urls, Options(**options), log, click.echo, state), host)
    run(app, listen(host, port), ready)

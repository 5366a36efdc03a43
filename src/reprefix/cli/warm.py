"""`reprefix warm`."""

import os
from pathlib import Path

import click


def _headers(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all(":" in value and value.isprintable() for value in values):
        raise click.BadParameter("give each header as 'NAME: VALUE'")
    return {name.strip(): text.strip() for name, _, text in (value.partition(":") for value in values)}


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option("--upstream", metavar="URL", help="A server or proxy, in place of each API's vendor.")
@click.option("--api-key", metavar="KEY", help="Else ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY.")
@click.option(
    "--header", "headers", multiple=True, callback=_headers, metavar="'NAME: VALUE'", help="Repeatable."
)
@click.option(
    "--long", is_flag=True, help="Buy the longer lifetime, for requests with no markers of their own."
)
def command(
    file: Path, upstream: str | None, api_key: str | None, headers: dict[str, str], long: bool
) -> None:
    """Write the prompts in FILE (request bodies as JSON lines, or a log) into a cache."""
    import asyncio

    from reprefix.proxy.warming import Warmer, read_requests

    entries = read_requests(file)
    warmer = Warmer(upstream_url=upstream, key=api_key, environment=os.environ, headers=headers, long=long)

    async def count_failures() -> int:
        failures = 0
        async for entry, result in warmer.warm(entries):
            if isinstance(result, str):
                failures += 1
            elif result is None or result.read is None:
                result = "sent; cache counts not reported"
            else:
                result = (
                    f"{result.prompt:,} tokens, {result.all_written:,} written, {result.read:,} already warm"
                )
            click.echo(f"line {entry.origin.line}: {result}")
        return failures

    if failures := asyncio.run(count_failures()):
        raise click.ClickException(f"{failures} of {len(entries)} requests were not warmed")

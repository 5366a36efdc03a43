"""`reprefix demo`."""

import click

from reprefix.engine.options import DEFAULT_MODEL, EngineOptions
from reprefix.errors import needing


@click.command()
@click.argument("model", default=DEFAULT_MODEL)
def command(model: str) -> None:
    """Show a miss, a hit, a cache broken by a timestamp and its mending, on MODEL."""
    import asyncio

    with needing("engine"):
        from reprefix.server.demo import demonstrate
        from reprefix.server.launch import ServerOptions, launch

    with launch(ServerOptions(EngineOptions(model=model)), lambda line: click.echo(line, err=True)) as app:
        asyncio.run(demonstrate(app, model, click.echo))

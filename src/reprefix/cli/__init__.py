"""The `reprefix` command. Each subcommand is a module that exposes `command` and imports its work late."""

from importlib import import_module
from typing import Any

import click

from reprefix.errors import ReprefixError

_COMMANDS = ("serve", "demo", "proxy", "warm", "audit", "plan", "cache")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"reprefix.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ReprefixError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="reprefix")
def main() -> None:
    """Prompt caching for LLMs: get the saving, and know why each miss happened."""

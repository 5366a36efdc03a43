"""Prompt caching for LLMs: get the saving, and know why each miss happened."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reprefix.errors import ReprefixError

if TYPE_CHECKING:
    from reprefix.engine.batch import Engine
    from reprefix.prompt import Prompt

__all__ = ["Engine", "Prompt", "ReprefixError"]

# Imported on first use: the engine takes seconds to load and needs an extra.
_HOMES = {"Engine": "reprefix.engine.batch", "Prompt": "reprefix.prompt"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reprefix' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)

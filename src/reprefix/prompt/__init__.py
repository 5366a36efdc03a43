"""Builds requests that cache well, for the official SDKs."""

from reprefix.prompt.builder import Prompt
from reprefix.prompt.fanout import fan_out
from reprefix.prompt.gemini import GeminiCaches
from reprefix.prompt.passages import PassageOrder
from reprefix.prompt.turns import ToolCall

__all__ = ["GeminiCaches", "PassageOrder", "Prompt", "ToolCall", "fan_out"]

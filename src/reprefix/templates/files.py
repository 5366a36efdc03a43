"""What a model's folder says about its text: the chat template, the special tokens and the turn's end."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprefix.errors import ModelError

_SMALL_WIDTH = 1024  # models narrower than this have under about half a billion parameters


@dataclass(frozen=True, slots=True)
class TextFiles:
    chat_template: str | None
    tool_template: str | None  # where the model keeps a second template for requests with tools
    named_tokens: dict[str, str]  # such as bos_token, which templates read
    end_tokens: frozenset[int]
    takes_images: bool
    is_small: bool


def read_text_files(folder: Path) -> TextFiles:
    config = _document(folder / "config.json")
    text_config = config | (config.get("text_config") or {})
    tokenizer = _document(folder / "special_tokens_map.json") | _document(folder / "tokenizer_config.json")
    templates = _templates(folder, tokenizer)
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in tokenizer.items()
        if name.endswith("_token")
    }
    ends = (text_config | _document(folder / "generation_config.json")).get("eos_token_id")
    return TextFiles(
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        named_tokens={name: value for name, value in spellings.items() if isinstance(value, str)},
        end_tokens=frozenset([ends] if isinstance(ends, int) else ends or ()),
        takes_images="vision_config" in config,
        is_small=text_config.get("hidden_size", text_config.get("n_embd", _SMALL_WIDTH)) < _SMALL_WIDTH,
    )


def _templates(folder: Path, tokenizer: dict[str, Any]) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").is_file():
        return {"default": file.read_text("utf-8")}
    stored = (tokenizer | _document(folder / "chat_template.json")).get("chat_template") or []
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored}


def _document(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error

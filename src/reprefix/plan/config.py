"""Finds a model's Hugging Face `config.json`, and reads what decides its memory."""

import json
from contextlib import suppress
from pathlib import Path

from reprefix.errors import InvalidInputError, ModelError
from reprefix.plan.architecture import shape_of
from reprefix.plan.memory import Shape
from reprefix.plan.names import suggestion
from reprefix.templates.hub import model_folder

_COMMON_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen3-8B",
    "deepseek-ai/DeepSeek-V3",
    "google/gemma-3-27b-it",
    "meta-llama/Llama-3.1-8B-Instruct",
    "meta-llama/Llama-3.3-70B-Instruct",
    "mistralai/Mistral-7B-Instruct-v0.3",
    "openai/gpt-oss-20b",
)


def read_shape(model: str) -> Shape:
    """`model` is a config file, a folder or a name on the hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not (path.exists() or path.suffix == ".json"):
        path = _from_the_hub(model)
    try:
        return shape_of(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        advice = "give --layers, --kv-heads and --head-dim instead"
        raise InvalidInputError(f"cannot read the model's shape from {path}: {error}; {advice}") from error


def _from_the_hub(model: str) -> Path:
    with suppress(ImportError, ValueError):  # `model_folder` explains both
        from huggingface_hub import try_to_load_from_cache

        if isinstance(downloaded := try_to_load_from_cache(model, "config.json"), str):
            return Path(downloaded)
    try:
        return model_folder(model, ["config.json"]) / "config.json"
    except ModelError as error:
        raise ModelError(f"{error}{suggestion(model, _COMMON_MODELS)}") from error

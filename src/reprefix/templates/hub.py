"""Finds a model's files in a folder or on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from reprefix.errors import ModelError, needing

TEXT_FILES = ("*.json", "*.jinja")
WEIGHT_FILES = ("model*.safetensors", "adapter_model.safetensors")


def model_folder(model: str, patterns: Sequence[str] = TEXT_FILES) -> Path:
    """A folder as it is, or a hub model's files that match `patterns`, downloaded where they are missing."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    with needing("tokenizer"):
        from huggingface_hub import errors, snapshot_download
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns="*/*"))
    except (errors.HFValidationError, errors.HfHubHTTPError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelError(f"{model!r} is no folder, and the hub did not supply it: {reason}") from error

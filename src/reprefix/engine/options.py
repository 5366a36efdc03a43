"""What an engine is started with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, slots=True)
class EngineOptions:
    model: str = DEFAULT_MODEL  # a hub name or a folder
    cache_memory: int | None = None  # bytes; by default a share of the device's memory
    dtype: Literal["auto", "bfloat16", "float32", "float64"] = "auto"
    device: str = "auto"
    adapters: Mapping[str, str] = field(default_factory=dict)  # name to folder or hub name
    cache_dir: Path | None = None
    cache_dir_quota: int | None = None  # bytes
    max_waiting: int = 1024

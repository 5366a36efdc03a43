"""Chooses the device, the number type and the backend for a model, and sizes its cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reprefix.engine.adapters import attach
from reprefix.engine.backend import Backend
from reprefix.engine.batching import Batch, Span
from reprefix.engine.cuda.support import can_fuse, has_bfloat16
from reprefix.engine.network import Network, Shape, load_model, read_config
from reprefix.engine.options import EngineOptions
from reprefix.errors import InvalidInputError
from reprefix.sizes import format_bytes
from reprefix.templates.hub import TEXT_FILES, WEIGHT_FILES, model_folder


@dataclass(frozen=True, slots=True)
class Folders:
    model: Path
    adapters: Mapping[str, Path]

    @classmethod
    def of(cls, options: EngineOptions) -> "Folders":
        """What the options name on the hub is downloaded."""
        files = TEXT_FILES + WEIGHT_FILES
        adapters = {name: model_folder(str(place), files) for name, place in options.adapters.items()}
        return cls(model_folder(options.model, files), adapters)


def load_backend(folders: Folders, options: EngineOptions) -> Backend:
    folder = folders.model
    config = read_config(folder)
    shape, device = Shape.of(config), _device(options.device)
    kind, dtype = _choose(shape, device, options.dtype, config.dtype)
    backend = kind(_network(folders, config, device, dtype), shape, device, dtype)
    _allocate(backend, backend.default_budget() if options.cache_memory is None else options.cache_memory)
    # The first batch compiles the kernels or reads them from disk.
    backend.clear_page(0)
    backend.logits(Batch.of([Span([0, 0], 0, [0], sampled=True)]))
    return backend


def _network(folders: Folders, config: Any, device: torch.device, dtype: torch.dtype) -> Network:
    model = load_model(folders.model, config, dtype)
    return Network(model, attach(model, folders.adapters, device))


def _device(name: str) -> torch.device:
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise InvalidInputError(f"cannot use the device {name!r}: {error}") from error
    return device


def _choose(
    shape: Shape, device: torch.device, asked: str, stored: torch.dtype | None
) -> tuple[type[Backend], torch.dtype]:
    """On a CPU, `auto` never rounds the stored weights."""
    if device.type == "cuda" and (asked == "bfloat16" or (asked == "auto" and has_bfloat16(device))):
        if not can_fuse(shape, device):
            return Backend, torch.bfloat16
        from reprefix.engine.cuda.backend import FusedBackend

        return FusedBackend, torch.bfloat16
    if device.type == "cpu" and (asked == "bfloat16" or (asked == "auto" and stored == torch.bfloat16)):
        from reprefix.engine.cpu.backend import PackedBackend, can_pack

        if can_pack(shape):
            return PackedBackend, torch.bfloat16
    return Backend, torch.float32 if asked == "auto" else getattr(torch, asked)


def _allocate(backend: Backend, budget: int) -> None:
    if budget < backend.page_bytes:
        page = format_bytes(backend.page_bytes)
        raise InvalidInputError(
            f"a cache of {format_bytes(budget)} is too small: one page of this model takes {page}"
        )
    try:
        backend.allocate(budget // backend.page_bytes)
    except (MemoryError, RuntimeError) as error:
        raise InvalidInputError(
            f"{backend.device} has no room for a cache of {format_bytes(budget)}"
        ) from error

"""Runs batches with PyTorch's own operators, on any device and in any type. Tuned backends build on it."""

import os
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from reprefix.engine.batching import PAGE_TOKENS, Batch, pages_for
from reprefix.engine.network import Network, Shape, Step

ALIGNMENT = 4096  # bytes; a disk can then read and write the pages in place
_CPU_MEMORY_SHARE, _GPU_MEMORY_SHARE = 0.25, 0.8
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Backend:
    """Owns the network and the KV pages. `kv` is [page, layer, KV head, keys or values, token, size]."""

    name = "plain"
    step_tokens = 512

    def __init__(self, network: Network, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        self.network = network.to(device)
        self.shape = shape
        self.device = device
        self.dtype = dtype
        self.step_tiles = 1 if device.type == "cpu" else 32  # other requests wait while these are encoded
        self._page_shape = (shape.layers, shape.kv_heads, 2, PAGE_TOKENS, shape.head_size)
        self.page_bytes = prod(self._page_shape) * dtype.itemsize
        self.kv = torch.empty(0)

    def default_budget(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.mem_get_info(self.device)[0] * _GPU_MEMORY_SHARE)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        return int(min(memory, int(limit) if limit.isdigit() else memory) * _CPU_MEMORY_SHARE)

    def allocate(self, pages: int) -> None:
        size = pages * self.page_bytes
        memory = torch.empty(size + ALIGNMENT, dtype=torch.uint8, device=self.device)
        start = -memory.data_ptr() % ALIGNMENT
        self.kv = memory[start : start + size].view(self.dtype).view(pages, *self._page_shape)

    def slot_tokens(self) -> Tensor:
        """Which of a page's tokens each item belongs to. It broadcasts over a page."""
        return torch.arange(PAGE_TOKENS)[:, None]

    def clear_page(self, page: int) -> None:
        self.kv[page].zero_()

    def copy_page(self, source: int, target: int) -> None:
        self.kv[target].copy_(self.kv[source])

    def logits(self, batch: Batch) -> Tensor:
        """Compute the batch's KV into its pages. Returns a row of logits for each sampled span."""
        tokens, positions, sampled = (
            torch.from_numpy(indices).to(self.device)
            for indices in (batch.tokens, batch.positions, batch.sampled)
        )
        features = [span.features for span in batch.spans if span.features is not None]
        embeddings = self.embed(tokens.clamp(min=0) if features else tokens)
        if features:
            embeddings[tokens < 0] = torch.cat(features).to(embeddings)
        self.network.routing.follow(batch.spans)
        logits: Tensor = self.network(embeddings, positions, sampled, self.step(batch))
        return logits

    def see(self, pixels: Tensor, adapter: str | None) -> Tensor:
        """Run the vision encoder on some tiles."""
        assert self.network.tower
        self.network.routing.give_all_to(adapter)
        features: Tensor = self.network.tower(pixels.to(self.device))
        return features

    def embed(self, tokens: Tensor) -> Tensor:
        return self.network.embed(tokens)

    def step(self, batch: Batch) -> Step:
        slots, tables = (torch.from_numpy(indices).to(self.device) for indices in (batch.slots, batch.tables))
        return _PlainStep(self.kv, batch, slots // PAGE_TOKENS, slots % PAGE_TOKENS, tables)


@dataclass(frozen=True, slots=True)
class _PlainStep:
    kv: Tensor
    batch: Batch
    pages: Tensor
    offsets: Tensor
    tables: Tensor

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        kv = self.kv[:, layer]
        kv[self.pages, :, :, self.offsets] = torch.stack((key, value), dim=2)
        queries = torch.split(query, [len(span.tokens) for span in self.batch.spans])
        attended = []
        for span, table, rows in zip(self.batch.spans, self.tables, queries, strict=True):
            gathered = kv[table[: pages_for(span.end)]].permute(2, 1, 0, 3, 4).flatten(2, 3)
            keys, values = gathered[:, None, :, : span.end]
            positions = torch.arange(span.end, device=kv.device)
            # SDPA's is_causal aligns to the top left, which is wrong after a hit.
            age = positions[span.start :, None] - positions
            visible = (age >= 0) & (age < (window or span.end))
            heads = rows.transpose(0, 1)[None]
            result = scaled_dot_product_attention(heads, keys, values, visible, scale=scale, enable_gqa=True)
            attended.append(result[0].transpose(0, 1))
        return torch.cat(attended)

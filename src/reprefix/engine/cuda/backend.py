"""The fused backend: swaps the Triton kernels into a network, and replays small steps as CUDA graphs."""

import torch
from torch import Tensor
from triton.errors import TritonError

from reprefix.engine.anatomy import dissect
from reprefix.engine.backend import Backend
from reprefix.engine.batching import Batch, Span, pages_for
from reprefix.engine.cuda.attention import TILE_QUERIES
from reprefix.engine.cuda.layer import FusedLayer
from reprefix.engine.cuda.step import Room, TiledStep
from reprefix.engine.cuda.tiling import Tiling
from reprefix.engine.network import Network, Shape, Step
from reprefix.engine.scheduler import MAX_RUNNING
from reprefix.errors import ModelError

# Beyond these, the card takes longer over a kernel than Python does to launch the next.
GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 769, 64))
_ADAPTER_ROWS = 64  # each adapter has its own graphs, captured as they are first needed
_TILES_PER_PROCESSOR = 2
_PARTS_PER_ROW = 4  # a batch whose prefixes branch more often than this runs without a graph


class FusedBackend(Backend):
    """All graphs share their input, their output and their working memory, since one runs at a time."""

    name = "fused"
    step_tokens = 2048

    def __init__(self, network: Network, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, shape, device, dtype)
        layers = getattr(network.decoder, "layers", [])
        for index in range(len(layers)):
            if parts := dissect(layers[index]):
                layers[index] = FusedLayer(parts)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._tile_rows = TILE_QUERIES // (shape.heads // shape.kv_heads)
        self._wanted_tiles = -(-_TILES_PER_PROCESSOR * processors // shape.kv_heads)
        self._rooms = [self._room(rows) for rows in GRAPH_ROWS]
        self._graphs: dict[tuple[Room, str | None], torch.cuda.CUDAGraph] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        indices = self._rooms[-1].starts[-1] + MAX_RUNNING * pages_for(shape.context_tokens)
        self._packed = torch.empty(indices, dtype=torch.int64, device=device)
        self._logits = torch.empty((MAX_RUNNING, shape.vocabulary), dtype=dtype, device=device)
        torch.cuda.empty_cache()  # the weights that were joined, which the cache may now use

    def allocate(self, pages: int) -> None:
        super().allocate(pages)
        batch = Batch.of([Span([0], 0, [0], sampled=True)])  # no request holds a page yet
        try:
            with torch.cuda.device(self.device):
                for room in reversed(self._rooms):  # the largest first, so that the others fit in its memory
                    self._replay(room, batch, self._tile(batch))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TritonError) as error:
            raise ModelError(
                f"the fused path does not run on {self.device}; the dtype float32 does without it: {error}"
            ) from error

    def logits(self, batch: Batch) -> Tensor:
        with torch.cuda.device(self.device):
            if _suits_a_graph(batch):
                tiling = self._tile(batch)
                needed = Room.of(batch, tiling)
                if room := next((room for room in self._rooms if room.holds(needed)), None):
                    return self._replay(room, batch, tiling)
            return super().logits(batch)

    def step(self, batch: Batch) -> Step:
        tiling = self._tile(batch)
        room = Room.of(batch, tiling)
        return TiledStep(
            self.kv, self.shape, room, torch.from_numpy(room.pack(batch, tiling)).to(self.device)
        )

    def _tile(self, batch: Batch) -> Tiling:
        return Tiling.of(batch, self._tile_rows, self._wanted_tiles)

    def _room(self, rows: int) -> Room:
        spans, splits = min(rows, MAX_RUNNING), self._wanted_tiles
        runs = 2 * (spans + rows // self._tile_rows)
        return Room(rows, spans, runs + splits, _PARTS_PER_ROW * rows + min(rows, self._tile_rows) * splits)

    def _replay(self, room: Room, batch: Batch, tiling: Tiling) -> Tensor:
        self._upload(room, batch, tiling)
        key = room, batch.spans[0].adapter
        if key not in self._graphs:
            self._graphs[key] = self._capture(*key)
        self._graphs[key].replay()
        return self._logits[: len(batch.sampled)].float()

    def _upload(self, room: Room, batch: Batch, tiling: Tiling) -> None:
        packed = torch.from_numpy(room.pack(batch, tiling))
        self._packed[: len(packed)].copy_(packed)

    def _capture(self, room: Room, adapter: str | None) -> torch.cuda.CUDAGraph:
        self.network.routing.give_all_to(adapter)
        graph = torch.cuda.CUDAGraph()
        # Kernels compile in a first run, outside the graph. Running a batch twice writes the same KV twice.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._run(room)
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            self._run(room)
        return graph

    def _run(self, room: Room) -> None:
        step = TiledStep(self.kv, self.shape, room, self._packed)
        logits = self.network(self.embed(step.tokens), step.positions, step.sampled, step)
        # Asked for as many rows as it has, the network gives them all, in order.
        self._logits[: room.sampled] = logits[step.sampled] if room.sampled == room.rows else logits


def _suits_a_graph(batch: Batch) -> bool:
    """A graph takes token ids, and gives all its rows to one adapter or to none."""
    adapter = batch.spans[0].adapter
    is_uniform = all(span.adapter == adapter and span.features is None for span in batch.spans)
    return is_uniform and len(batch.tokens) <= (GRAPH_ROWS[-1] if adapter is None else _ADAPTER_ROWS)

"""The packed backend: swaps the Numba kernels into a bfloat16 network."""

import sys
from math import gcd

import numpy as np
import torch
from torch import Tensor, nn

from reprefix.engine.anatomy import LINEAR, Affine, dissect
from reprefix.engine.backend import Backend
from reprefix.engine.batching import Batch
from reprefix.engine.cpu.attention import MAX_GROUP, MAX_HEAD_SIZE
from reprefix.engine.cpu.modules import FusedLayer, PackedLinear, PackedStep
from reprefix.engine.cpu.packing import Packer, aligned
from reprefix.engine.cpu.simd import FEATURES, LANES
from reprefix.engine.cpu.team import link_openmp
from reprefix.engine.cpu.tile import WIDTH
from reprefix.engine.network import Network, Shape, Step

_MAX_SPLITS = 8


def can_pack(shape: Shape) -> bool:
    whole_tiles = shape.head_size % WIDTH == shape.hidden_size % WIDTH == 0
    fits = whole_tiles and shape.head_size <= MAX_HEAD_SIZE and shape.heads <= shape.kv_heads * MAX_GROUP
    return fits and sys.platform == "linux" and {"+avx2", "+fma"} <= FEATURES and link_openmp()


class PackedBackend(Backend):
    """A page has the plain backend's size, in the layout of `attention.py`."""

    name = "packed"

    def __init__(self, network: Network, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(network, shape, device, dtype)
        packer = Packer()
        layers = getattr(network.decoder, "layers", [])
        for index, layer in enumerate(layers):
            if (parts := dissect(layer)) and parts.down.weight.shape[1] % LANES == 0:
                layers[index] = FusedLayer(parts, packer, last=index == len(layers) - 1)
        _swap_linears(network, packer)
        _widen_the_rest(network)
        threads = torch.get_num_threads()
        self._splits = min(threads // gcd(threads, shape.kv_heads), _MAX_SPLITS)

    def allocate(self, pages: int) -> None:
        *outer, tokens, size = self._page_shape
        self._pairs = aligned((pages, *outer, tokens * size // 2), np.int32)
        self.kv = torch.from_numpy(self._pairs).view(torch.bfloat16)

    def slot_tokens(self) -> Tensor:
        tokens, size = self._page_shape[-2:]
        keys = torch.arange(tokens).view(1, tokens, 1).expand(size // 2, tokens, 2)
        values = torch.arange(tokens).view(tokens // 2, 1, 2).expand(tokens // 2, size, 2)
        return torch.stack((keys.flatten(), values.flatten()))

    def embed(self, tokens: Tensor) -> Tensor:
        return super().embed(tokens).float()

    def step(self, batch: Batch) -> Step:
        return PackedStep(batch, self._pairs, self.shape, self._splits)


def _swap_linears(module: nn.Module, packer: Packer) -> None:
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if not isinstance(child, LINEAR):
            _swap_linears(child, packer)
        elif (affine := Affine.of(child)).weight.shape[1] % LANES == 0:
            setattr(module, name, PackedLinear(affine, packer))


def _widen_the_rest(network: Network) -> None:
    """Activations are float32. Copying also lets go of the mapped weight file."""
    table = network.decoder.get_input_embeddings()
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            copy = parameter.to(parameter.dtype if module is table else torch.float32, copy=True)
            setattr(module, name, nn.Parameter(copy, requires_grad=False))

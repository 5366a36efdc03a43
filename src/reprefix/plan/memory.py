"""How much memory a model's KV cache takes, and how many sequences fit beside the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from reprefix.errors import InvalidInputError

DTYPE_BITS = {
    **dict.fromkeys(("bfloat16", "bf16", "float16", "fp16"), 16),
    **dict.fromkeys(("float32", "fp32"), 32),
    **dict.fromkeys(("float8", "fp8", "int8"), 8),
    **dict.fromkeys(("fp4", "int4"), 4),
}


@dataclass(frozen=True, slots=True)
class Layer:
    numbers: int  # that it keeps for one token
    window: int = 0  # it keeps only so many tokens; 0 is all


@dataclass(frozen=True, slots=True)
class Shape:
    layers: Mapping[Layer, int]  # how many there are of each
    context_tokens: int | None = None
    weight_bytes: int | None = None

    @classmethod
    def of_heads(cls, layers: int, kv_heads: int, head_dim: int) -> "Shape":
        return cls({Layer(2 * kv_heads * head_dim): layers})

    @property
    def numbers(self) -> int:
        return sum(count * layer.numbers for layer, count in self.layers.items())

    def with_window(self, window: int) -> "Shape":
        return replace(self, layers={Layer(self.numbers, window): 1})


@dataclass(frozen=True, slots=True)
class Footprint:
    tokens: int  # in one sequence
    bytes_per_token: int
    bytes: int  # for one sequence
    bytes_without_windows: int  # in an engine that keeps whole prefixes, so that it can reuse them
    weight_bytes: int | None
    sequences: int | None  # how many fit


def footprint(shape: Shape, tokens: int, bits: int = 16, memory: int | None = None) -> Footprint:
    def size(numbers: int) -> int:
        return -(-numbers * bits // 8)

    kept = (count * each.numbers * min(tokens, each.window or tokens) for each, count in shape.layers.items())
    if not (sequence := size(sum(kept))):
        raise InvalidInputError("this model has no layer that keeps keys and values")
    fitting = None if memory is None else max(0, memory - (shape.weight_bytes or 0)) // sequence
    whole = size(shape.numbers * tokens)
    return Footprint(tokens, size(shape.numbers), sequence, whole, shape.weight_bytes, fitting)

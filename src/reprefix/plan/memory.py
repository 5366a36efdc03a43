"""How much memory a model's KV cache takes, and how many sequences fit beside the weights."""

from dataclasses import dataclass

from reprefix.errors import InvalidInputError

DTYPE_BITS = {
    **dict.fromkeys(("bfloat16", "bf16", "float16", "fp16"), 16),
    **dict.fromkeys(("float32", "fp32"), 32),
    **dict.fromkeys(("float8", "fp8", "int8"), 8),
    **dict.fromkeys(("fp4", "int4"), 4),
}


@dataclass(frozen=True, slots=True)
class Shape:
    """What a model keeps for each token."""

    layers: int  # those that keep keys and values
    numbers: int  # for one token in one layer
    window: int = 0
    windowed_layers: int = 0  # these keep only the last `window` tokens
    context_tokens: int | None = None
    weight_bytes: int | None = None

    @classmethod
    def of_heads(cls, layers: int, kv_heads: int, head_dim: int) -> "Shape":
        return cls(layers, 2 * kv_heads * head_dim)


@dataclass(frozen=True, slots=True)
class Footprint:
    tokens: int  # in one sequence
    bytes_per_token: int
    bytes: int  # for one sequence
    bytes_without_windows: int  # in an engine that keeps whole prefixes, so that it can reuse them
    weight_bytes: int | None
    sequences: int | None  # how many fit


def footprint(shape: Shape, tokens: int, bits: int = 16, memory: int | None = None) -> Footprint:
    def size(layer_tokens: int) -> int:
        return -(-layer_tokens * shape.numbers * bits // 8)

    forgotten = shape.windowed_layers * max(0, tokens - shape.window)
    sequence = size(shape.layers * tokens - forgotten)
    if not sequence:
        raise InvalidInputError("this model has no layer that keeps keys and values")
    fitting = None if memory is None else max(0, memory - (shape.weight_bytes or 0)) // sequence
    whole = size(shape.layers * tokens)
    return Footprint(tokens, size(shape.layers), sequence, whole, shape.weight_bytes, fitting)

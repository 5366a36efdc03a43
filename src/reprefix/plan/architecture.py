"""What a config says of each layer's KV, and of the size of the weights."""

from collections import Counter
from collections.abc import Collection
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from reprefix.plan.memory import Layer, Shape

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
_Layers = Annotated[int, msgspec.Meta(ge=1, le=10_000)]

_SYNONYMS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "attention_chunk_size": "sliding_window",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "moe_num_experts": "num_experts",
    "moe_num_shared_experts": "n_shared_experts",
    "layers_block_type": "layer_types",
    "block_types": "layer_types",
    "full_attn_idxs": "attn_layer_indices",
    "attention_head_dim": "head_dim",
}
# Configs older than `layer_types` leave it to the family: every n-th layer sees the whole sequence.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "llama4_text": 4, "gemma3_text": 6}
_FULL = ("full_attention", "attention", "indexed_attention", "hybrid")
_WINDOWED = ("sliding_attention", "chunked_attention")
_WITHOUT_KV = ("linear_attention", "mamba", "conv", "mlp", "moe")
_UNGATED = ("apertus", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2")


class _Quantization(msgspec.Struct):
    bits: _Size = 0
    quant_method: str = ""


class _Heads(msgspec.Struct):
    """Where a layer differs from the rest."""

    head_dim: _Size = 0
    num_key_value_heads: _Size = 0


class _Config(msgspec.Struct):
    num_hidden_layers: _Layers
    num_attention_heads: _Layers
    hidden_size: _Size
    model_type: str = ""
    num_key_value_heads: _Size = 0
    multi_query: bool = False
    new_decoder_architecture: bool = False  # Falcon's, which then goes by `num_kv_heads`
    num_kv_heads: _Size = 0
    head_dim: _Size = 0
    max_position_embeddings: _Size = 0
    # Layers that differ
    per_layer_config: dict[str, _Heads] = {}
    global_head_dim: _Size = 0
    num_global_key_value_heads: _Size = 0
    num_kv_shared_layers: _Size = 0  # the last ones, which read an earlier layer's KV
    layer_types: tuple[str, ...] = ()
    sliding_window: _Size = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Size | str = 0
    max_window_layers: _Size = 0
    full_attention_interval: _Size = 0
    attn_layer_period: _Size = 0
    attn_layer_offset: _Size = 0
    attn_layer_indices: tuple[int, ...] = ()
    hybrid_override_pattern: str = ""
    # Latent attention
    kv_lora_rank: _Size = 0
    q_lora_rank: _Size = 0
    qk_rope_head_dim: _Size = 0
    qk_nope_head_dim: _Size = 0
    v_head_dim: _Size = 0
    index_head_dim: _Size = 0  # of the key by which sparse attention picks tokens
    compress_ratios: tuple[int, ...] = ()
    # Weights
    vocab_size: _Size = 0
    tie_word_embeddings: bool = True
    vocab_size_per_layer_input: _Size = 0
    hidden_size_per_layer_input: _Size = 0
    intermediate_size: _Size | tuple[_Size, ...] = 0
    shared_expert_intermediate_size: _Size = 0
    num_experts: _Size = 0
    n_shared_experts: _Size = 0
    moe_intermediate_size: _Size = 0
    first_k_dense_replace: _Size = 0
    quantization_config: _Quantization | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_numbers(self) -> int:
        if self.kv_lora_rank:
            return self.kv_lora_rank + self.qk_rope_head_dim + self.index_head_dim
        heads = self.num_kv_heads if self.new_decoder_architecture else self.num_key_value_heads
        heads = heads or (1 if self.multi_query else self.num_attention_heads)
        return 2 * heads * self.head_size


def shape_of(document: Any) -> Shape:
    """Raises ValueError if the config lacks a dimension, or has layers of an unknown kind."""
    fields = msgspec.convert(document, dict[str, Any])
    fields = fields | text_model if isinstance(text_model := fields.get("text_config"), dict) else fields
    known = {_SYNONYMS.get(name, name): value for name, value in fields.items() if value is not None}
    if isinstance(kinds := known.get("layer_types"), list):
        known.setdefault("num_hidden_layers", len(kinds))
    config = msgspec.convert(known, _Config, strict=False)
    kinds = _layer_kinds(config)[: max(0, config.num_hidden_layers - config.num_kv_shared_layers)]
    layers = Counter(_layer(config, *each) for each in enumerate(kinds) if each[1] not in _WITHOUT_KV)
    return Shape(layers, config.max_position_embeddings or None, _weight_bytes(config))


def _layer(config: _Config, index: int, kind: str) -> Layer:
    if kind not in (*_FULL, *_WINDOWED):
        raise ValueError(f"it has layers of an unknown kind, {kind!r}")
    own = _Heads() if kind in _WINDOWED else _Heads(config.global_head_dim, config.num_global_key_value_heads)
    own = {int(at): heads for at, heads in config.per_layer_config.items()}.get(index, own)
    config = replace(config, **{name: size for name, size in msgspec.structs.asdict(own).items() if size})
    return Layer(config.kv_numbers, config.sliding_window if kind in _WINDOWED else 0)


def _layer_kinds(config: _Config) -> list[str]:
    if config.layer_types:
        return list(config.layer_types)
    if config.compress_ratios:
        return ["compressed_attention"]
    layers = range(config.num_hidden_layers)
    if attending := _attending_layers(config):
        return ["full_attention" if n in attending else "linear_attention" for n in layers]
    if not (config.sliding_window and config.use_sliding_window):
        return ["full_attention" for _ in layers]
    pattern = config.sliding_window_pattern or _FULL_LAYER_EVERY.get(config.model_type)
    if every := len(pattern) if isinstance(pattern, str) else pattern or 0:
        return ["sliding_attention" if (n + 1) % every else "full_attention" for n in layers]
    return ["sliding_attention" if n >= config.max_window_layers else "full_attention" for n in layers]


def _attending_layers(config: _Config) -> Collection[int]:
    """In a hybrid of attention and recurrent layers. Each family has its own way to say it."""
    if every := config.full_attention_interval:
        return range(every - 1, config.num_hidden_layers, every)
    if every := config.attn_layer_period:
        return range(config.attn_layer_offset, config.num_hidden_layers, every)
    marked = (n for n, kind in enumerate(config.hybrid_override_pattern) if kind == "*")
    return {*config.attn_layer_indices, *marked}


def _weight_bytes(config: _Config) -> int:
    """The text model's matrices, in 16 bits unless the config says that the layers are quantized."""
    bits = 16
    if quantized := config.quantization_config:
        bits = quantized.bits or {"fp8": 8, "mxfp4": 4}.get(quantized.quant_method, bits)
    embeddings = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
    embeddings += (
        config.num_hidden_layers * config.vocab_size_per_layer_input * config.hidden_size_per_layer_input
    )
    layers = config.num_hidden_layers * _attention_weights(config) + _feed_forward_weights(config)
    return 2 * embeddings + layers * bits // 8


def _attention_weights(config: _Config) -> int:
    hidden, heads = config.hidden_size, config.num_attention_heads
    if not config.kv_lora_rank:
        return hidden * (2 * heads * config.head_size + config.kv_numbers)
    query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    queries = config.q_lora_rank * (hidden + query_width) or hidden * query_width
    expansion = config.kv_lora_rank * heads * (config.qk_nope_head_dim + config.v_head_dim)
    return queries + expansion + hidden * (config.kv_numbers + heads * config.v_head_dim)


def _feed_forward_weights(config: _Config) -> int:
    widths = config.intermediate_size or 4 * config.hidden_size
    dense_width = widths if isinstance(widths, int) else sum(widths) // len(widths)
    experts = config.num_experts + config.n_shared_experts
    expert_width = (
        experts * (config.moe_intermediate_size or dense_width) + config.shared_expert_intermediate_size
    )
    dense_layers = config.first_k_dense_replace if config.num_experts else config.num_hidden_layers
    width = dense_layers * dense_width + (config.num_hidden_layers - dense_layers) * expert_width
    return (2 if config.model_type in _UNGATED else 3) * config.hidden_size * width

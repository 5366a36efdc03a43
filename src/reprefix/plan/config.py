"""A model's shape from its Hugging Face `config.json` alone."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec

from reprefix.errors import InvalidInputError, ModelError
from reprefix.plan.memory import Shape
from reprefix.plan.names import suggestion
from reprefix.templates.hub import model_folder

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
}
# Configs older than `layer_types` leave it to the family: every n-th layer sees the whole sequence.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt_oss": 2, "cohere2": 4, "llama4_text": 4, "gemma3_text": 6}
_UNGATED = ("gpt2", "gpt_bigcode", "gpt_neox", "gptj", "opt", "phi", "starcoder2", "falcon")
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


class _Quantization(msgspec.Struct):
    bits: _Size = 0
    quant_method: str = ""


class _Config(msgspec.Struct):
    num_hidden_layers: _Layers
    num_attention_heads: _Layers
    hidden_size: _Size
    model_type: str = ""
    num_key_value_heads: _Size = 0
    multi_query: bool = False
    head_dim: _Size = 0
    max_position_embeddings: _Size = 0
    # Windows, and layers without attention
    layer_types: tuple[str, ...] = ()
    sliding_window: _Size = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Size | str = 0
    max_window_layers: _Size = 0
    full_attention_interval: _Size = 0
    # Latent attention
    kv_lora_rank: _Size = 0
    q_lora_rank: _Size = 0
    qk_rope_head_dim: _Size = 0
    qk_nope_head_dim: _Size = 0
    v_head_dim: _Size = 0
    # Weights
    vocab_size: _Size = 0
    tie_word_embeddings: bool = True
    intermediate_size: _Size = 0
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
            return self.kv_lora_rank + self.qk_rope_head_dim
        heads = self.num_key_value_heads or (1 if self.multi_query else self.num_attention_heads)
        return 2 * heads * self.head_size


def read_shape(model: str) -> Shape:
    """`model` is a config file, a folder or a name on the hub."""
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not (path.exists() or path.suffix == ".json"):
        path = _from_the_hub(model)
    try:
        return shape_of(msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict[str, Any]))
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


def shape_of(document: dict[str, Any]) -> Shape:
    text_model = document.get("text_config")
    fields = document | text_model if isinstance(text_model, dict) else document
    known = {_SYNONYMS.get(name, name): value for name, value in fields.items() if value is not None}
    config = msgspec.convert(known, _Config)
    kinds = _layer_kinds(config)
    windowed = sum(kind in ("sliding_attention", "chunked_attention") for kind in kinds)
    return Shape(
        layers=windowed + sum(kind in ("full_attention", "attention") for kind in kinds),
        numbers=config.kv_numbers,
        window=config.sliding_window,
        windowed_layers=windowed if config.sliding_window else 0,
        context_tokens=config.max_position_embeddings or None,
        weight_bytes=_weight_bytes(config),
    )


def _layer_kinds(config: _Config) -> list[str]:
    if config.layer_types:
        return list(config.layer_types)
    layers = range(config.num_hidden_layers)
    if every := config.full_attention_interval:
        return ["linear_attention" if (n + 1) % every else "full_attention" for n in layers]
    if not (config.sliding_window and config.use_sliding_window):
        return ["full_attention" for _ in layers]
    pattern = config.sliding_window_pattern or _FULL_LAYER_EVERY.get(config.model_type)
    if every := len(pattern) if isinstance(pattern, str) else pattern or 0:
        return ["sliding_attention" if (n + 1) % every else "full_attention" for n in layers]
    return ["sliding_attention" if n >= config.max_window_layers else "full_attention" for n in layers]


def _weight_bytes(config: _Config) -> int:
    """The text model's matrices, in 16 bits unless the config says that the layers are quantized."""
    bits = 16
    if quantized := config.quantization_config:
        bits = quantized.bits or {"fp8": 8, "mxfp4": 4}.get(quantized.quant_method, bits)
    embeddings = config.vocab_size * config.hidden_size * (1 if config.tie_word_embeddings else 2)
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
    dense_width = config.intermediate_size or 4 * config.hidden_size
    expert_width = (config.num_experts + config.n_shared_experts) * (
        config.moe_intermediate_size or dense_width
    )
    dense_layers = config.first_k_dense_replace if config.num_experts else config.num_hidden_layers
    width = dense_layers * dense_width + (config.num_hidden_layers - dense_layers) * expert_width
    return (2 if config.model_type in _UNGATED else 3) * config.hidden_size * width

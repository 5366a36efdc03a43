"""A Transformers model whose attention we supply, through the library's attention hook."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn

from reprefix.engine.lowrank import Routing
from reprefix.errors import ModelError

_HOOK = "reprefix"
# Passing the hook's own check is not enough: some models keep other state between tokens.
FAMILIES = ("gemma3_text", "gpt2", "llama", "mistral", "phi3", "qwen2", "qwen3")
VISION_FAMILIES = ("idefics3",)
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_UNSUPPORTED = {
    "quantization_config": "its weights are quantized",
    "attn_logit_softcapping": "it caps attention scores",
    "use_bidirectional_attention": "its attention is not causal",
    "add_cross_attention": "it attends to an encoder",
}


class Step(Protocol):
    """One batch's view of the KV pages."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Store the keys and values, and attend causally. All tensors are [token, head, size]."""


@dataclass(frozen=True, slots=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    vocabulary: int
    context_tokens: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        heads = text.num_attention_heads
        return cls(
            layers=text.num_hidden_layers,
            heads=heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or heads,
            head_size=getattr(text, "head_dim", None) or text.hidden_size // heads,
            hidden_size=text.hidden_size,
            vocabulary=text.vocab_size,
            context_tokens=text.max_position_embeddings,
        )


class Tower(nn.Module):
    """A vision encoder: from tiles of [colour, y, x] to `tile_tokens` embeddings for each."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder, self.connector = model.vision_model, model.connector
        self.placeholder: int = model.image_token_id
        self.tile_tokens: int = model.image_seq_len

    def forward(self, pixels: Tensor) -> Tensor:
        dtype = self.encoder.get_input_embeddings().patch_embedding.weight.dtype
        features: Tensor = self.connector(self.encoder(pixels.to(dtype)).last_hidden_state)
        return features


class Network(nn.Module):
    """The one forward path. A backend may swap faster modules into it."""

    def __init__(self, model: Any, routing: Routing) -> None:
        super().__init__()
        self.routing = routing
        self.tower = Tower(model.base_model) if model.config.model_type in VISION_FAMILIES else None
        self.decoder: Any = model.base_model.text_model if self.tower else model.base_model
        self.head: nn.Module = model.get_output_embeddings()
        self._logit_cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)

    def embed(self, tokens: Tensor) -> Tensor:
        embeddings: Tensor = self.decoder.get_input_embeddings()(tokens)
        return embeddings

    def forward(self, embeddings: Tensor, positions: Tensor, sampled: Tensor, step: Step) -> Tensor:
        """The logits of the rows in `sampled`."""
        output = self.decoder(
            inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False, step=step
        )
        hidden = output.last_hidden_state[0]
        # A fused last layer has dropped the other rows already.
        logits: Tensor = self.head(hidden if len(hidden) == len(sampled) else hidden[sampled])
        return torch.tanh(logits / self._logit_cap) * self._logit_cap if self._logit_cap else logits


def read_config(folder: Path) -> Any:
    """The model's configuration, or a ModelError that says why we cannot run it."""
    try:
        family = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
        _check_family(family, FAMILIES + VISION_FAMILIES)
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _check_family(config.get_text_config().model_type, FAMILIES)
    except (OSError, ValueError, KeyError) as error:
        raise ModelError(f"cannot read config.json in {folder}: {error}") from error
    if reason := _refusal(config) or _refusal(config.get_text_config()):
        raise ModelError(f"cannot run this {family} model: {reason}")
    if not any(folder.glob("model*.safetensors")):
        raise ModelError(
            f"{folder} has no model.safetensors; other weight formats can run code, so we load none"
        )
    return config


def _check_family(family: object, tested: tuple[str, ...]) -> None:
    if family not in tested:
        raise ModelError(f"cannot run a model of type {family!r}: the tested types are {', '.join(tested)}")


def _refusal(config: Any) -> str | None:
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(value for value in ropes.values() if isinstance(value, dict))]:
        if (kind := rope.get("rope_type", "default")) not in _FIXED_ROPES:
            return (
                f"its {kind!r} RoPE changes with the length of the text, which would make cached keys wrong"
            )
    return next(
        (f"{why} ({name})" for name, why in _UNSUPPORTED.items() if getattr(config, name, None)), None
    )


def load_model(folder: Path, config: Any, dtype: torch.dtype) -> Any:
    transformers.AttentionInterface.register(_HOOK, _attend)
    sees = config.model_type in VISION_FAMILIES
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation={"text_config": _HOOK, "vision_config": "sdpa"} if sees else _HOOK,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"cannot load the weights in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"the weights in {folder} lack {len(missing)} tensors, such as {missing[0]}")
    return model.eval().requires_grad_(False)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    step: Step,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    query, key, value = rows
    return step.attend(module.layer_idx, query, key, value, scaling, sliding_window)[None], None

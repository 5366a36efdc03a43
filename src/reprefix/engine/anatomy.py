"""The weights of a Llama-like decoder layer, for backends that fuse it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from reprefix.engine.lowrank import Adapted, Updates

LINEAR = (nn.Linear, Conv1D, Adapted)
_FUSIBLE = (
    "LlamaDecoderLayer",
    "MistralDecoderLayer",
    "Phi3DecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3DecoderLayer",
)


@dataclass(frozen=True, slots=True)
class Affine:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    updates: Updates | None = None

    @classmethod
    def of(cls, *linears: Any) -> "Affine":
        """One map whose outputs are those of `linears`, side by side."""
        updates = [linear.updates if isinstance(linear, Adapted) else None for linear in linears]
        bases: list[Any] = [linear.base if isinstance(linear, Adapted) else linear for linear in linears]
        weights = [base.weight.T if isinstance(base, Conv1D) else base.weight for base in bases]
        if len(bases) == 1:
            return cls(weights[0], bases[0].bias, updates[0])
        bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        return cls(torch.cat(weights), bias, Updates.join(updates, [len(weight) for weight in weights]))


@dataclass(frozen=True, slots=True)
class LayerParts:
    """x += output(attend(rotate(head_norms(qkv(norm(x))))));  x += down(silu(gate) * up of norm(x))."""

    index: int
    attention_norm: Tensor
    qkv: Affine
    head_norms: Tensor | None  # [queries or keys, size]
    output: Affine
    mlp_norm: Tensor
    gate_up: Affine
    down: Affine
    epsilon: float
    scale: float
    window: int | None


def dissect(layer: Any) -> LayerParts | None:
    """None for a layer that computes anything else, which then keeps its own code."""
    if type(layer).__name__ not in _FUSIBLE:
        return None
    attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
    whole_heads_rotate = config.rope_parameters.get("partial_rotary_factor", 1) == 1
    if config.hidden_act != "silu" or not whole_heads_rotate:
        return None
    joined = config.model_type == "phi3"
    windowed_throughout = config.model_type in ("mistral", "phi3")
    normed = hasattr(attention, "q_norm")
    return LayerParts(
        index=attention.layer_idx,
        attention_norm=layer.input_layernorm.weight,
        qkv=Affine.of(attention.qkv_proj)
        if joined
        else Affine.of(attention.q_proj, attention.k_proj, attention.v_proj),
        head_norms=torch.stack((attention.q_norm.weight, attention.k_norm.weight)) if normed else None,
        output=Affine.of(attention.o_proj),
        mlp_norm=layer.post_attention_layernorm.weight,
        gate_up=Affine.of(mlp.gate_up_proj) if joined else Affine.of(mlp.gate_proj, mlp.up_proj),
        down=Affine.of(mlp.down_proj),
        epsilon=config.rms_norm_eps,
        scale=attention.scaling,
        window=getattr(config if windowed_throughout else attention, "sliding_window", None),
    )

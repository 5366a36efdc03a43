"""Reads LoRA adapters as PEFT saves them, and refuses those that would compute anything else."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from reprefix.engine.anatomy import LINEAR, Affine
from reprefix.engine.lowrank import Adapted, LowRank, Routing, Updates
from reprefix.errors import ModelError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _DOWN, _UP = "base_model.model.", ".lora_A.weight", ".lora_B.weight"
# These steer training, or choose layers, which the saved tensors name too. PEFT keeps adding settings that
# change what an adapter computes, so any other must be off.
_HARMLESS = frozenset(
    (
        *(
            "auto_mapping",
            "base_model_name_or_path",
            "inference_mode",
            "peft_version",
            "revision",
            "task_type",
        ),
        *("exclude_modules", "layers_pattern", "layers_to_transform", "target_modules", "fan_in_fan_out"),
        *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    )
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # most others rewrite the base weights
_Rank = Annotated[int, msgspec.Meta(gt=0)]


class _Settings(msgspec.Struct, frozen=True):
    peft_type: str
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    bias: str = "none"

    def rank_and_scale(self, layer: str) -> tuple[int, float]:
        rank = _matching(self.rank_pattern, layer, self.r)
        alpha = _matching(self.alpha_pattern, layer, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def attach(model: nn.Module, adapters: Mapping[str, Path], device: torch.device) -> Routing:
    """Wrap each layer that some adapter changes. The result says which rows are whose."""
    routing = Routing()
    by_layer: defaultdict[str, dict[str, LowRank]] = defaultdict(dict)
    for name, folder in adapters.items():
        try:
            for layer, factors in _read(folder, model).items():
                by_layer[layer][name] = LowRank(factors.down.to(device), factors.up.to(device))
        except (ModelError, OSError, ValueError, re.error, msgspec.MsgspecError, SafetensorError) as error:
            raise ModelError(f"cannot use the adapter {name!r} in {folder}: {error}") from error
    for layer, updates in by_layer.items():
        model.set_submodule(layer, Adapted(model.get_submodule(layer), Updates(routing, updates)))
    return routing


def _read(folder: Path, model: nn.Module) -> dict[str, LowRank]:
    settings = _read_settings(folder)
    if not (folder / WEIGHTS).is_file():
        raise ModelError(f"it has no {WEIGHTS}; other weight formats can run code, so we load none")
    tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in load_file(folder / WEIGHTS).items()}
    modules, factors = dict(model.named_modules()), {}
    for layer in [key.removesuffix(_DOWN) for key in tensors if key.endswith(_DOWN)]:
        if not isinstance(module := modules.get(layer), LINEAR):
            raise ModelError(f"this model has no linear layer {layer}")
        if layer + _UP not in tensors:
            raise ModelError(f"it lacks {layer}{_UP}")
        down, up = tensors.pop(layer + _DOWN), tensors.pop(layer + _UP)
        factors[layer] = _fit(layer, Affine.of(module).weight, down, up, settings)
    own = model.state_dict()
    for key, tensor in tensors.items():
        # Beside an update of the head, PEFT saves a copy of the head and of the embeddings.
        original = own.get(key.replace(".base_layer.", "."))
        if original is None or not torch.equal(tensor.to(original.dtype), original):
            raise ModelError(f"it changes {key}, and we run only low-rank updates of linear layers")
    if not factors:
        raise ModelError(f"{WEIGHTS} holds no LoRA weights")
    return factors


def _read_settings(folder: Path) -> _Settings:
    if not (folder / CONFIG).is_file():
        raise ModelError(f"it has no {CONFIG}")
    fields = msgspec.json.decode((folder / CONFIG).read_text("utf-8-sig"), type=dict[str, Any])
    if (kind := fields.get("peft_type")) != "LORA":
        raise ModelError(f"its peft_type is {kind!r}, and we run only LORA")
    settings = msgspec.convert(fields, _Settings)
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise ModelError(
            f"init_lora_weights={settings.init_lora_weights!r} may need altered base weights; "
            "PEFT converts such adapters with path_initial_model_for_weight_conversion"
        )
    known = _HARMLESS.union(_Settings.__struct_fields__)
    unknown = [name for name, value in fields.items() if value and name not in known]
    if extras := unknown + ["bias"] * (settings.bias != "none"):
        raise ModelError(f"it sets {' and '.join(extras)}, and we run only plain LoRA")
    return settings


def _fit(layer: str, weight: Tensor, down: Tensor, up: Tensor, settings: _Settings) -> LowRank:
    (outputs, inputs), (rank, scale) = weight.shape, settings.rank_and_scale(layer)
    if (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
        raise ModelError(
            f"its factors for {layer} are {list(up.shape)} and {list(down.shape)}, "
            f"where this model and its rank need {[outputs, rank]} and {[rank, inputs]}"
        )
    factors = LowRank(down.to(weight.dtype, copy=True), (up.double() * scale).to(weight.dtype))
    if not (factors.down.isfinite().all() and factors.up.isfinite().all()):
        raise ModelError(f"its weights for {layer} are not finite")
    return factors


def _matching(patterns: Mapping[str, Any] | None, layer: str, default: Any) -> Any:
    """A pattern is a regular expression for the end of a layer's name, and the first that fits counts."""
    fitting = (value for end, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({end})", layer))
    return next(fitting, default)

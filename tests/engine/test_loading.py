import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from reprefix import Engine
from reprefix.errors import InvalidInputError, ModelError
from tests.engine.tiny import Rig, prompt, save_model, stock_model


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "lfm2"}, "type 'lfm2'"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "remote.Config"}}, "type 'custom'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic' RoPE"),
        ({"attn_logit_softcapping": 50.0}, "caps attention scores"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(folder, change, reason):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=reason):
        Engine(folder)


def test_only_safetensors_are_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"no model\.safetensors"):
        Engine(folder)


def test_missing_and_cut_weights_are_refused(folder):
    file = folder / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(file).items() if "up_proj" not in name}, file)
    with pytest.raises(ModelError, match="lack 4 tensors"):
        Engine(folder)
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ModelError, match="cannot load the weights"):
        Engine(folder)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cache_memory": "1KiB"}, "too small"),
        ({"cache_memory": "9000TB"}, "no room"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_bad_options_are_named(folder, options, reason):
    with pytest.raises(InvalidInputError, match=reason):
        Engine(folder, **options)


@pytest.mark.parametrize(
    ("family", "overrides", "backend"),
    [
        ("llama", {"head_dim": 8}, "plain"),
        ("llama", {"intermediate_size": 100, "hidden_act": "gelu"}, None),
        ("phi3", {"partial_rotary_factor": 0.5}, None),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, None),
    ],
)
def test_unusual_shapes_still_run_right(tmp_path, family, overrides, backend):
    rig = Rig(save_model(tmp_path, family, **overrides), device="cpu")
    assert backend in (None, rig.core.backend.name)
    assert rig.error(rig.run(prompt(100)), stock_model(tmp_path)) < 0.08

import json
import math
import subprocess
import sys

import pytest

from reprefix.errors import InvalidInputError, ModelError
from reprefix.plan.architecture import shape_of
from reprefix.plan.memory import footprint
from reprefix.sizes import format_count, parse_count

DIMENSIONS = "memory --layers 32 --kv-heads 8 --head-dim 128"
LLAMA = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
}


def test_the_textbook_shape(plan):
    found = plan(f"{DIMENSIONS} --tokens 8192")
    assert (found["bytes_per_token"], found["bytes"]) == (131_072, 2**30)
    assert plan(f"{DIMENSIONS} --tokens 8Ki --dtype FP8")["bytes"] == 2**29
    assert plan(f"{DIMENSIONS} --tokens 8Ki --window 2Ki")["bytes"] == 2**28
    assert plan(f"{DIMENSIONS} --memory 24GiB --weights 15.5GiB")["sequences"] == 8
    assert plan(f"{DIMENSIONS} --memory 1GB --weights 16GB")["sequences"] == 0


def test_a_config_gives_the_shape_and_the_weights(plan, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(LLAMA | {"time_step_limit": [0, math.inf]}, indent=2), encoding="utf-8-sig"
    )
    for model in (tmp_path, tmp_path / "config.json"):
        found = plan("memory --memory 24GiB", model)
        assert (found["bytes"], found["sequences"]) == (2**30, 9)
    assert "beside the weights: 9" in plan("memory --memory 24GiB", tmp_path, text=True)


def built(family, **options):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **options)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config), config.to_dict()


def kv_numbers(model):
    """For one token, by the widths of the projections."""
    factors = {"k_proj": 2, "kv_a_proj_with_mqa": 1}
    named = ((name.rpartition(".")[2], each) for name, each in model.named_modules())
    return sum(factors[name] * each.out_features for name, each in named if name in factors)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "gemma2", "gemma3_text", "deepseek_v3"]
)
def test_the_shape_agrees_with_transformers(family):
    model, document = built(family, num_hidden_layers=6)
    kinds = document.pop("layer_types", None)  # as older configs are
    shape = shape_of(document)
    assert shape.numbers == kv_numbers(model)
    assert shape.weight_bytes == pytest.approx(2 * model.num_parameters(), rel=0.01)
    if kinds:
        assert sum(n for layer, n in shape.layers.items() if layer.window) == kinds.count("sliding_attention")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", {"num_hidden_layers": 12, "num_kv_shared_layers": 3}),
        ("jamba", {"num_hidden_layers": 16, "num_experts": 2}),
        ("bamba", {"num_hidden_layers": 4, "attn_layer_indices": [1]}),
        ("nemotron_h", {"hybrid_override_pattern": "M-M*-"}),
    ],
)
def test_layers_that_differ(family, options):
    model, document = built(family, **options)
    assert shape_of(document).numbers == kv_numbers(model) > 0


def test_older_spellings_of_layers_that_differ():
    assert shape_of(LLAMA | {"hybrid_override_pattern": "M-*-*"}).numbers == 2 * 2048
    wide = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 512}
    assert shape_of(LLAMA | wide).numbers == 2048 + 8192
    falcon = {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 2}
    assert shape_of(LLAMA | falcon).numbers == 32 * 512


def test_windows_and_layers_without_attention():
    kinds = ["sliding_attention", "full_attention", "linear_attention", "sliding_attention"]
    shape = shape_of({"text_config": LLAMA | {"layer_types": kinds, "sliding_window": 100}})
    found = footprint(shape, 1000)
    assert (found.bytes, found.bytes_without_windows) == (1200 * 4096, 3000 * 4096)
    assert footprint(shape, 50).bytes == 150 * 4096
    assert shape_of(LLAMA | {"sliding_window": 100, "use_sliding_window": False}) == shape_of(LLAMA)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"num_hidden_layers": 2}',
        json.dumps(LLAMA | {"hidden_size": -1}),
        json.dumps(LLAMA | {"layer_types": ["novel"]}),
    ],
)
def test_a_bad_config_names_the_way_out(plan, tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    assert "give --layers" in plan("memory", tmp_path, fails=True)


def test_a_misspelt_model_gets_suggestions(plan, monkeypatch):
    def missing(model, patterns):
        raise ModelError("not on the hub")

    monkeypatch.setattr("reprefix.plan.config.model_folder", missing)
    assert "Did you mean meta-llama/Llama-3.1-8B-Instruct" in plan("memory lama-3.1-8b-instruct", fails=True)


def test_incomplete_options_are_refused(plan):
    assert "all of --layers" in plan("memory --layers 3", fails=True)
    assert "'lots' is not a count" in plan(f"{DIMENSIONS} --tokens lots", fails=True)
    assert "at least 1" in plan(f"{DIMENSIONS} --tokens 0", fails=True)


def test_counts_as_people_type_them():
    typed = ["8k", "8K", "8Ki", " 5M ", "1.5m", "50,000", "50_000", "7B"]
    assert list(map(parse_count, typed)) == [8000, 8000, 8192, 5e6, 1.5e6, 5e4, 5e4, 7e9]
    assert list(map(format_count, (999, 999_999, 93_600_000))) == ["999", "1M", "93.6M"]
    for bad in ("", "-1", "1,5M", "5MB", "9" * 400):
        with pytest.raises(InvalidInputError):
            parse_count(bad)


def test_plan_starts_without_heavy_libraries():
    program = (
        "import sys; from reprefix.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "assert not {'torch', 'aiohttp', 'rich', 'genai_prices', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", program, "plan", *DIMENSIONS.split()], check=True, capture_output=True
    )

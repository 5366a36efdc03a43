import json
import subprocess
import sys

import pytest

from reprefix.errors import InvalidInputError, ModelError
from reprefix.plan.config import shape_of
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
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding="utf-8-sig")
    for model in (tmp_path, tmp_path / "config.json"):
        found = plan("memory --memory 24GiB", model)
        assert (found["bytes"], found["sequences"]) == (2**30, 9)
    assert "beside the weights: 9" in plan("memory --memory 24GiB", tmp_path, text=True)


@pytest.mark.parametrize(
    "family",
    ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gpt2", "deepseek_v3"],
)
def test_the_shape_agrees_with_transformers(family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    document = config.to_dict()
    kinds = document.pop("layer_types", None)  # as older configs are
    shape = shape_of(document)
    assert shape.weight_bytes == pytest.approx(2 * model.num_parameters(), rel=0.01)
    if kinds:
        assert shape.windowed_layers == kinds.count("sliding_attention")
    widths = {
        name.rpartition(".")[2]: getattr(each, "out_features", 0) for name, each in model.named_modules()
    }
    expected = widths.get("kv_a_proj_with_mqa") or 2 * widths.get("k_proj", config.hidden_size)
    assert shape.numbers == expected


def test_windows_and_layers_without_attention():
    kinds = ["sliding_attention", "full_attention", "linear_attention", "sliding_attention"]
    shape = shape_of({"text_config": LLAMA | {"layer_types": kinds, "sliding_window": 100}})
    found = footprint(shape, 1000)
    assert (found.bytes, found.bytes_without_windows) == (1200 * 4096, 3000 * 4096)
    assert footprint(shape, 50).bytes == 150 * 4096
    assert not shape_of(LLAMA | {"sliding_window": 100, "use_sliding_window": False}).windowed_layers


@pytest.mark.parametrize(
    "content", ["", "[]", '{"num_hidden_layers": 2}', json.dumps(LLAMA | {"hidden_size": -1})]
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

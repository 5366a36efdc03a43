"""LoRA adapters against PEFT in float64."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from reprefix import Engine
from reprefix.errors import InvalidInputError, ModelError
from tests.engine.test_accuracy import PATHS, TOLERANCES, packed
from tests.engine.tiny import FAMILIES, Rig, prompt, save_adapter, save_model, stock_adapted, stock_model

# PEFT remarks on adapters for a head that is tied to the embeddings, and on GPT-2's two kinds of layer.
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:fan_in_fan_out")
SOME_LAYERS = {"gpt2": "c_attn", "phi3": "gate_up_proj"}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Gives a family's two adapters: one for all layers, and one for a few and the head."""

    @cache
    def adapters(family="llama"):
        some = [SOME_LAYERS[family]] if family in SOME_LAYERS else ["q_proj", "v_proj", "up_proj"]
        settings = {"target_modules": [*some, "lm_head"], "r": 34, "use_rslora": True}
        patterns = {"rank_pattern": {some[-1]: 3}, "alpha_pattern": {r"1\..*_(proj|attn)": 2}}
        return {
            "all": save_adapter(tmp_path_factory.mktemp("all"), tiny(family)),
            "some": save_adapter(tmp_path_factory.mktemp("some"), tiny(family), 1, **settings, **patterns),
        }

    return adapters


@pytest.mark.parametrize("path", [path for path in PATHS if path != ("cpu", "float32")], ids="-".join)
@pytest.mark.parametrize("family", FAMILIES)
def test_one_batch_matches_peft_cold_and_after_a_hit(tiny, adapters, family, path):
    folder, named = tiny(family), adapters(family)
    rig = Rig(folder, adapters=named, device=path[0], dtype=path[1])
    stocks = {None: stock_model(folder)} | {name: stock_adapted(folder, named[name]) for name in named}
    for tokens, cached in ((prompt(200), 0), ((*prompt(150), *prompt(9, seed=1)), 150)):
        tickets = {name: rig.add(tokens, {"adapter": name}) for name in ("some", None, "all")}
        rig.drain()
        for name, ticket in tickets.items():
            assert rig.cached(ticket) == cached
            assert rig.error(ticket, stocks[name]) < TOLERANCES[path]
            assert name is None or rig.error(ticket, stocks[None]) > 0.5


@packed
def test_on_the_packed_path_a_batch_changes_no_bit(tiny, adapters):
    bare, rig = Rig(tiny(), device="cpu"), Rig(tiny(), adapters=adapters(), device="cpu")
    alone = rig.rows(rig.run(prompt(100), {"adapter": "all", "tenant": "other"}))
    base, adapted, _ = (rig.add(prompt(100), {"adapter": name}) for name in (None, "all", "some"))
    rig.drain()
    assert torch.equal(rig.rows(adapted), alone)
    assert torch.equal(rig.rows(base), bare.rows(bare.run(prompt(100))))


def test_layers_that_cannot_be_packed(tmp_path):
    folder = save_model(tmp_path / "model", "llama", intermediate_size=100)
    adapter = save_adapter(tmp_path / "adapter", folder)
    rig = Rig(folder, adapters={"a": adapter}, device="cpu")
    assert rig.error(rig.run(prompt(70), {"adapter": "a"}), stock_adapted(folder, adapter)) < 0.08


def test_on_disk_an_adapter_is_its_name_and_its_weights(tmp_path):
    folder = save_model(tmp_path / "model", "llama", max_position_embeddings=2048)
    first, second = (save_adapter(tmp_path / str(seed), folder, seed) for seed in range(2))

    def cached(named, *names):
        engine = Engine(folder, cache_memory="8MiB", cache_dir=tmp_path / "cache", adapters=named)
        settings = {"max_tokens": 1, "progress": False}
        return [engine.generate([prompt(1030)], adapter=name, **settings)[0].cached_tokens for name in names]

    assert cached({"a": first}, "a") == [0]
    assert cached({"a": first, "twin": first}, None, "twin", "a") == [0, 0, 1024]
    assert cached({"a": second}, "a") == [0]


def test_the_engine_takes_one_name_or_one_for_each_prompt(tiny, adapters):
    engine = Engine(tiny(), cache_memory="1MiB", adapters=adapters(), dtype="float64")

    def outputs(count, adapter):
        results = engine.generate(["Hello"] * count, adapter=adapter, temperature=0, max_tokens=6)
        return [tuple(result.completions[0].tokens) for result in results]

    mixed = outputs(3, ["some", None, "all"])
    assert mixed == outputs(1, "some") + outputs(1, None) + outputs(1, "all") and len(set(mixed)) == 3
    with pytest.raises(InvalidInputError, match="no adapter named 'other'"):
        outputs(1, "other")
    with pytest.raises(InvalidInputError, match="1 adapter names for 2 prompts"):
        outputs(2, ["all"])


@pytest.fixture
def adapter(adapters, tmp_path):
    return shutil.copytree(adapters()["all"], tmp_path / "adapter")


def refusal(folder, adapter):
    with pytest.raises(ModelError, match="cannot use the adapter 'mine'") as raised:
        Engine(folder, cache_memory="1MiB", adapters={"mine": adapter})
    return str(raised.value)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"use_dora": True}, "sets use_dora"),
        ({"bias": "all"}, "sets bias"),
        ({"alora_invocation_tokens": [1]}, "sets alora_invocation_tokens"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"a_later_variant": {"depth": 2}}, "sets a_later_variant"),
        ({"init_lora_weights": "pissa"}, "'pissa' may need altered base weights"),
        ({"r": 5}, "and its rank need"),
        ({"r": "four"}, "$.r"),
        ({"alpha_pattern": {"(": 1}}, "unterminated subpattern"),
    ],
)
def test_settings_that_would_run_wrongly_are_refused(tiny, adapter, change, reason):
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change), "utf-8-sig")
    assert reason in refusal(tiny(), adapter)


LAYER = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tensors: tensors.clear(), "holds no LoRA weights"),
        (lambda tensors: tensors.pop(f"{LAYER}.lora_B.weight"), "lacks"),
        (lambda tensors: tensors[f"{LAYER}.lora_B.weight"].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.zeros(261, 128)}), "changes lm_head.weight"),
        (
            lambda tensors: tensors.update({"e.lora_embedding_A": torch.zeros(1)}),
            "changes e.lora_embedding_A",
        ),
    ],
)
def test_weights_that_would_run_wrongly_are_refused(tiny, adapter, change, reason):
    file = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)
    assert reason in refusal(tiny(), adapter)


def test_another_models_adapter_and_missing_files_are_refused(tiny, adapter):
    assert "no linear layer model.layers.0" in refusal(tiny("gpt2"), adapter)
    assert "where this model and its rank need" in refusal(tiny("qwen3"), adapter)
    (weights := adapter / "adapter_model.safetensors").write_bytes(b"cut")
    assert "header" in refusal(tiny(), adapter)
    weights.rename(adapter / "adapter_model.bin")
    assert "can run code" in refusal(tiny(), adapter)
    assert "no adapter_config.json" in refusal(tiny(), tiny())

"""SmolLM2 through `reprefix.Engine`, against stock Transformers in float32."""

import pytest
import torch
import transformers

from reprefix import Engine
from reprefix.errors import InvalidInputError
from tests.engine.tiny import stock_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = " ".join(f"Gate {number} closes at {number % 12 + 1} o'clock." for number in range(30))
QUESTIONS = ("When does gate 3 close?", "What is the capital of France?")
CHATS = [
    [{"role": "system", "content": FACTS}, {"role": "user", "content": question}] for question in QUESTIONS
]


@pytest.fixture(scope="module")
def engine():
    return Engine(MODEL, cache_memory="256MiB")


@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.25), ("float32", 0.001)])
def test_logprobs_match_cold_and_after_a_hit(dtype, tolerance):
    engine, stock = (
        Engine(MODEL, cache_memory="256MiB", dtype=dtype, device="cpu"),
        stock_model(MODEL, torch.float32),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    results = engine.generate(CHATS, temperature=0, max_tokens=12, logprobs=5, progress=False)
    cold, hit = sorted(result.cached_tokens for result in results)
    assert cold == 0 and hit > 300
    for chat, result in zip(CHATS, results, strict=True):
        [completion] = result.completions
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert result.prompt_tokens == len(tokens)
        assert completion.text == tokenizer.decode(completion.tokens, skip_special_tokens=True)
        with torch.no_grad():
            logits = stock(torch.tensor([tokens + completion.tokens[:-1]])).logits[0, len(tokens) - 1 :]
        for row, alternatives in zip(logits.log_softmax(-1), completion.alternatives, strict=True):
            expected = [row[alternative.token].item() for alternative in alternatives]
            assert [alternative.logprob for alternative in alternatives] == pytest.approx(
                expected, abs=tolerance
            )


def test_text_messages_and_tokens_come_back_in_order_with_progress(engine, capsys):
    prompts = [
        "1, 2, 3, 4,",
        [{"role": "user", "content": QUESTIONS[1]}],
        [33, 28, 216, 34, 28, 216, 35, 28, 216, 36, 28],
    ]
    text, chat, tokens = engine.generate(prompts, temperature=0, max_tokens=12, stop=" 7")
    assert text.text == tokens.text == " 5, 6,"
    assert "Paris" in chat.text
    assert "3/3" in capsys.readouterr().err


def test_a_lone_prompt_is_refused_rather_than_run_letter_by_letter(engine):
    for lone in ("Hello", CHATS[0]):
        with pytest.raises(InvalidInputError, match="list of prompts"):
            engine.generate(lone)

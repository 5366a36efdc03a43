import json
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from reprefix.chat.sampling import Sampling
from reprefix.engine.job import Finished, Token
from reprefix.engine.sampler import Sampler, adjust, choose
from reprefix.engine.text import Pieces, TextStream
from reprefix.errors import InvalidInputError
from tests.engine.tiny import END, Rig, prompt

LOGITS = torch.tensor([0.3, 2.0, -1.0, 1.2, 0.9, -torch.inf, 1.7, -0.2])


@pytest.fixture
def rig(tiny):
    return Rig(tiny())


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, []),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_p": 0}, [TopPLogitsWarper(0)]),
        ({"top_k": 4, "top_p": 0.8, "temperature": 2}, [TopKLogitsWarper(4), TopPLogitsWarper(0.8)]),
        ({"top_p": 0.75, "min_p": 0.4}, [TopPLogitsWarper(0.75), MinPLogitsWarper(0.4)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(settings, warpers):
    scores = LOGITS[None] / settings.get("temperature", 1)
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].softmax(-1).tolist()
    samplers = [Sampler(Sampling(seed=1, **settings), sample, (), None) for sample in range(4000)]
    counts = Counter(choose(LOGITS.repeat(4000, 1), samplers))
    assert set(counts) == {token for token, chance in enumerate(expected) if chance}
    assert [counts[token] / 4000 for token in range(8)] == pytest.approx(expected, abs=0.025)


def test_repetition_counts_the_prompt_and_the_other_penalties_only_the_reply():
    settings = Sampling(
        repetition_penalty=1.5, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={0: 3}
    )
    sampler, logits = Sampler(settings, 0, (1, 2), None), LOGITS.clone()
    for token in (3, 3, 4):
        sampler.accept(token)
    adjust(logits[None], [sampler])
    expected = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[1, 2, 3, 4]]), LOGITS[None])[0]
    torch.testing.assert_close(logits, expected + torch.tensor([3, 0, 0, -1, -0.75, 0, 0, 0]))


def test_a_seed_repeats_whatever_runs_beside_it(rig):
    settings = {"temperature": 1, "top_p": 0.9, "max_tokens": 12}
    alone = rig.run(prompt(30), seed=5, **settings)
    same, other = (rig.add(prompt(30), seed=seed, **settings) for seed in (5, 6))
    rig.drain()
    assert rig.output(alone) == rig.output(same) != rig.output(other)


def test_samples_differ_and_share_the_prompt(rig):
    ticket = rig.run(prompt(300), n=4, temperature=1, seed=0, max_tokens=6)
    assert len({tuple(rig.output(ticket, sample)) for sample in range(4)}) == 4
    assert rig.cached(ticket) == 0
    assert rig.core.stats().tokens_computed == 300 + 3 + 4 * 5


def test_logprobs_are_the_models_own(rig):
    ticket = rig.run(prompt(30), logprobs=3, logit_bias={9: 100}, max_tokens=1)
    expected, token = rig.rows(ticket)[0].log_softmax(-1), rig.events[ticket][1]
    assert (token.token, token.logprob.logprob) == (9, pytest.approx(expected[9].item(), abs=1e-4))
    assert [alternative.token for alternative in token.alternatives] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize(
    ("ignore_eos", "end"), [(False, Finished(0, "end", 1)), (True, Finished(0, "length", 3))]
)
def test_the_end_token_is_silent(rig, ignore_eos, end):
    events = rig.events[rig.run(prompt(5), logit_bias={END: 100}, ignore_eos=ignore_eos)]
    assert events[1] == Token(0, END, "")
    assert events[-1] == end


def test_a_stop_string_ends_the_reply(rig):
    [letter] = rig.core.template.encode("a")
    events = rig.events[rig.run(prompt(5), logit_bias={letter: 100}, stop=("aaa",), max_tokens=9)]
    assert events[1:] == [Token(0, letter, "")] * 3 + [Finished(0, "stop", 3, "aaa")]


def test_a_random_model_follows_a_grammar(rig):
    schema = {"type": "array", "items": {"enum": ["é", "no"]}, "minItems": 2, "maxItems": 2}
    grammar = json.dumps(
        {"grammars": [{"json_schema": schema | {"x-guidance": {"whitespace_flexible": False}}}]}
    )
    events = rig.events[rig.run(prompt(5), {"grammar": grammar}, temperature=1, seed=0, n=3, max_tokens=50)]
    for sample in range(3):
        first, second = json.loads(
            "".join(e.text for e in events if isinstance(e, Token) and e.sample == sample)
        )
        assert {first, second} <= {"é", "no"}
    with pytest.raises(InvalidInputError, match="cannot be enforced"):
        rig.add(prompt(5), {"grammar": "start: missing"})


@given(st.text("ab😀é", max_size=12), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=2))
def test_a_stream_gives_whole_characters_up_to_the_first_stop(text, stops):
    stream, data, streamed = TextStream(stops), text.encode(), ""
    for at in range(len(data)):
        streamed += stream.feed(data[at : at + 1], final=at + 1 == len(data))
        if stream.stopped_by:
            break
    found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert streamed == text[: min(found)[1] if found else None]


def test_pieces_of_a_byte_level_vocabulary(rig, tiny):
    pieces, text = Pieces(tiny(), ()), " naïve 😀\n\x7f\u00ad"
    assert b"".join(pieces[token] for token in rig.core.template.encode(text)) == text.encode()


def test_pieces_of_a_sentencepiece_vocabulary(tmp_path):
    tokenizer = Tokenizer(models.BPE({"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2, "▁": 3, "<0x0A>": 4}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    pieces = Pieces(tmp_path, ())
    assert b"".join(pieces[token] for token in range(5)) == " café \n".encode()

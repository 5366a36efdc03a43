"""The fused path. How it cuts up attention is tested anywhere, and the rest where there is a card."""

import re
import sys
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reprefix.engine.batching import PAGE_TOKENS, Batch, Span, pages_for
from reprefix.engine.cuda.tiling import Tiling
from reprefix.engine.job import Token
from tests.engine.test_accuracy import TOLERANCES
from tests.engine.tiny import (
    FAMILIES,
    VOCABULARY,
    Rig,
    prompt,
    save_adapter,
    save_model,
    stock_adapted,
    stock_model,
)

on_a_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@st.composite
def batches(draw):
    """Each span goes on from some of the full pages of the one before."""
    spans, full, fresh = [], [], count()
    for _ in range(draw(st.integers(1, 12))):
        kept = full[: draw(st.integers(0, len(full)))]
        start = len(kept) * PAGE_TOKENS + draw(st.integers(0, 300))
        length = draw(st.just(1) | st.integers(1, 150))
        own = pages_for(start + length) - len(kept) + draw(st.integers(0, 2))
        spans.append(Span([0] * length, start, kept + [next(fresh) for _ in range(own)], sampled=True))
        full = spans[-1].table[: start // PAGE_TOKENS]
    return Batch.of(spans)


@given(batches(), st.sampled_from([1, 9, 16, 64]), st.integers(1, 200))
def test_tiles_cover_each_page_of_a_row_once(batch, tile_rows, wanted):
    tiling = Tiling.of(batch, tile_rows, wanted)
    seen = [{} for _ in batch.tokens]
    for top, bottom, first, stop, table, part in tiling.tiles.tolist():
        assert 0 < bottom - top <= tile_rows
        for row in range(top, bottom):
            assert part not in seen[row]
            seen[row][part] = batch.tables.ravel()[table + first : table + stop].tolist()
    for row, parts in enumerate(seen):
        assert len(parts) == tiling.bounds[row + 1] - tiling.bounds[row]
        pages = [page for part in range(len(parts)) for page in parts[part]]
        assert len(pages) >= pages_for(batch.positions[row] + 1)
        assert pages == batch.spans[batch.owners[row]].table[: len(pages)]


def test_a_shared_prefix_is_read_once():
    spans = [Span([0], 30 * PAGE_TOKENS, [*range(30), 30 + own], sampled=True) for own in range(16)]
    tiles = Tiling.of(Batch.of(spans), tile_rows=16, wanted=33).tiles
    assert (tiles[:, 3] - tiles[:, 2]).sum() == 30 + 16


class OnTheDeviceAlone(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), operator
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
def test_the_forward_pass_neither_reads_from_the_device_nor_copies_to_it(tiny, family):
    """A graph can hold neither. Reading fails on the meta device, whose tensors have no values."""
    network = Rig(tiny(family), device="cpu", dtype="float32").core.backend.network.to("meta")
    indices = torch.arange(5, device="meta")
    step = SimpleNamespace(attend=lambda layer, query, *_: query)
    with torch.inference_mode(), OnTheDeviceAlone():
        logits = network(network.embed(indices), indices, indices[:2], step)
    assert logits.shape == (2, VOCABULARY)


def assert_right(rig, folder):
    stock = stock_model(folder)
    assert max(rig.error(ticket, stock) for ticket in rig.events) < TOLERANCES["cuda", "bfloat16"]


@pytest.fixture
def replays(monkeypatch):
    replay, graphs = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@on_a_card
@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_serve_batches_that_shrink_and_grow(tiny, family, replays):
    rig = Rig(tiny(family), pages=64, device="cuda")
    replays.clear()
    rig.run(prompt(900))
    assert len(replays) == 2  # the prompt is too long for a graph
    for wave in range(2):
        for index in range(19):
            rig.add(
                (*prompt(200 + 300 * (index % 2)), *prompt(3, seed=wave * 19 + index + 1)),
                max_tokens=index + 1,
            )
        rig.drain()
    assert len(replays) >= 2 + 2 * 19
    assert len(set(replays)) >= 6
    assert_right(rig, tiny(family))


@on_a_card
def test_padding_writes_to_no_page(tiny, replays):
    backend = Rig(tiny(), pages=8, device="cuda").core.backend
    with torch.inference_mode():
        backend.kv.normal_()
        backend.logits(Batch.of([Span([1] * 8, 0, [1], sampled=True)]))  # leaves its indices behind
        before = backend.kv.normal_().clone()
        backend.logits(Batch.of([Span([1, 2, 3], 70, [5, 6], True), Span([4, 5], 0, [7], True)]))
    assert replays[-2] is replays[-1]
    written = (backend.kv != before).any(dim=(1, 2, 3, 5)).nonzero().tolist()
    assert written == [[6, 6], [6, 7], [6, 8], [7, 0], [7, 1]]


@on_a_card
def test_prefixes_that_branch_at_every_page(tmp_path):
    save_model(tmp_path, "gpt2", max_position_embeddings=4096)
    rig, text = Rig(tmp_path, pages=200, device="cuda"), prompt(3200)
    rig.run(text)
    for end in range(PAGE_TOKENS, len(text), PAGE_TOKENS):
        rig.add((*text[:end], text[end] ^ 1), max_tokens=2)
    rig.drain()
    assert_right(rig, tmp_path)


@on_a_card
@pytest.mark.parametrize(
    ("family", "heads", "kv_heads", "size"),
    [("phi3", 3, 3, 96), ("qwen3", 14, 2, 128), ("gemma3_text", 4, 1, 256), ("qwen3", 6, 2, 80)],
)
def test_other_heads(tmp_path, family, heads, kv_heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    rig = Rig(save_model(tmp_path, family, **shape), device="cuda")
    assert rig.core.backend.name == "fused"
    for index in range(3):
        rig.add((*prompt(300), index))
    rig.drain()
    assert_right(rig, tmp_path)


@on_a_card
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_each_adapter_has_its_own_graphs(tiny, tmp_path, family, replays):
    named = {str(seed): save_adapter(tmp_path / str(seed), tiny(family), seed) for seed in range(2)}
    stocks = {name: stock_adapted(tiny(family), folder) for name, folder in named.items()}
    stocks[None] = stock_model(tiny(family))
    rig = Rig(tiny(family), adapters=named, device="cuda")
    for seed, name in enumerate(["0", "1", None, "0"]):
        replays.clear()
        tickets = [rig.add(prompt(10, 3 * seed + index), {"adapter": name}) for index in range(3)]
        rig.drain()
        assert len(replays) == 3
        assert max(rig.error(ticket, stocks[name]) for ticket in tickets) < TOLERANCES["cuda", "bfloat16"]


@on_a_card
def test_one_batch_samples_in_every_way(tiny):
    rig, text = Rig(tiny(), device="cuda"), prompt(40)
    drawn = {"temperature": 1, "seed": 0, "max_tokens": 30}
    nucleus, top, penalized, ranked, constrained = (
        rig.add(text, **drawn, top_p=0.3),
        rig.add(text, **drawn, top_k=3),
        rig.add(text, max_tokens=30, presence_penalty=2, repetition_penalty=1.5, logit_bias={7: 1.0}),
        rig.add(text, **drawn, logprobs=4),
        rig.add(text, {"grammar": "start: /[a-c]{12}/"}, **drawn),
    )
    rig.drain()

    def steps(ticket):
        assert len(rig.output(ticket)) == 30
        return zip(rig.rows(ticket), rig.output(ticket), strict=True)

    assert all(row.softmax(0)[row > row[token]].sum() < 0.3 + 1e-4 for row, token in steps(nucleus))
    assert all((row > row[token]).sum() < 3 for row, token in steps(top))
    for index, (row, token) in enumerate(steps(penalized)):
        said = list(set(rig.output(penalized)[:index]))
        seen = list({*text, *said})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.5, row[seen] * 1.5)
        row[said] -= 2
        row[7] += 1
        assert row[token] > row.max() - 1e-4
    events = [event for event in rig.events[ranked] if isinstance(event, Token)]
    for event, (row, token) in zip(events, steps(ranked), strict=True):
        expected = [row.log_softmax(0)[token].item(), *row.log_softmax(0).topk(4).values.tolist()]
        assert [it.logprob for it in (event.logprob, *event.alternatives)] == pytest.approx(
            expected, abs=1e-4
        )
    reply = "".join(event.text for event in rig.events[constrained] if isinstance(event, Token))
    assert re.fullmatch("[a-c]{12}", reply)


@on_a_card
def test_without_triton_the_plain_path_runs(tiny, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    rig = Rig(tiny(), device="cuda")
    assert rig.core.backend.name == "plain"
    assert "Triton does not run here" in caplog.text
    rig.run(prompt(100))
    assert_right(rig, tiny())

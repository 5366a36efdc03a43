"""Logits against the stock Transformers forward pass in float64, whatever the cache did."""

import os
import subprocess
import sys

import pytest
import torch

from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.cpu.simd import FEATURES
from tests.engine.tiny import FAMILIES, Rig, prompt, stock_model

# The largest error in any logit, as a share of the logits' standard deviation.
TOLERANCES = {
    ("cpu", "float64"): 1e-6,
    ("cpu", "float32"): 1e-4,
    ("cpu", "bfloat16"): 0.08,
    ("cuda", "float32"): 1e-4,
    ("cuda", "bfloat16"): 0.2,
}
PATHS = [path for path in TOLERANCES if path[0] == "cpu" or torch.cuda.is_available()]
packed = pytest.mark.skipif(
    sys.platform != "linux" or "+avx2" not in FEATURES, reason="the packed path needs AVX2"
)


@pytest.fixture(params=FAMILIES)
def folder(request, tiny):
    return tiny(request.param)


@pytest.fixture(params=PATHS, ids="-".join)
def path(request):
    return request.param


@pytest.fixture
def rig(folder, path):
    """Every job that a test ran must match the stock model."""
    rig = Rig(folder, pages=12, device=path[0], dtype=path[1])
    yield rig
    stock = stock_model(folder)
    assert max(rig.error(ticket, stock) for ticket in rig.events) < TOLERANCES[path]


def test_hits_to_the_exact_token(rig):
    text = prompt(3 * PAGE_TOKENS)
    assert rig.cached(rig.run(text)) == 0
    for shared in (1, PAGE_TOKENS - 1, PAGE_TOKENS, PAGE_TOKENS + 1, 150):
        assert rig.cached(rig.run((*text[:shared], text[shared] ^ 1, *prompt(20, seed=shared)))) == shared
    again = rig.run(text)
    assert rig.cached(again) == len(text) - 1
    assert rig.cached(rig.run((*text, *rig.output(again), 7, 7))) == len(text) + 2


def test_after_an_eviction(rig):
    rig.run(prompt(400))
    rig.run(prompt(600, seed=1))
    assert rig.core.stats().tokens_evicted
    assert 0 < rig.cached(rig.run(prompt(400))) < 200


def test_after_a_preemption(rig):
    tickets = [rig.add(prompt(185, seed), max_tokens=75) for seed in range(3)]
    rig.drain()
    assert rig.core.stats().preemptions
    assert [len(rig.output(ticket)) for ticket in tickets] == [75] * 3


def test_in_a_mixed_batch(rig):
    common = prompt(140)
    decoding = [rig.add((*common, index), max_tokens=8) for index in range(3)]
    for _ in range(3):
        rig.step()
    hit, cold = rig.add((*common, 9, *prompt(30, seed=1))), rig.add(prompt(50, seed=2))
    rig.step()
    assert rig.core.stats().running == 5
    rig.drain()
    assert [rig.cached(ticket) for ticket in (*decoding, hit, cold)] == [0, 140, 140, 140, 0]


@packed
def test_on_the_packed_path_a_hit_in_a_batch_gives_the_bits_of_a_cold_run_alone(folder):
    rig, text = Rig(folder, device="cpu"), prompt(600)
    assert rig.core.backend.name == "packed"
    alone = rig.rows(rig.run(text, {"tenant": "other"}, max_tokens=8))
    rig.run((*text[:333], 1))
    tickets = [rig.add(tokens, max_tokens=8) for tokens in (text[:400], text, prompt(77, seed=1))]
    rig.drain()
    assert rig.cached(tickets[1]) >= 333
    assert torch.equal(rig.rows(tickets[1]), alone)


@packed
def test_the_kernels_for_processors_without_avx512():
    features = "+64bit,+avx,+avx2,+fma,+sse4.2,+cmov"
    environment = os.environ | {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": features,
        "OMP_NUM_THREADS": "3",
    }
    selection = "(cpu-bfloat16 or packed_path) and (qwen3 or gemma3)"
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", selection], env=environment, check=True
    )

"""Tiny models with random weights, and a way to hold the engine's logits against the stock forward pass."""

import time
from collections import defaultdict
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from reprefix.chat.sampling import Sampling
from reprefix.engine.batching import PAGE_TOKENS
from reprefix.engine.core import Core
from reprefix.engine.job import Job, Started, Token
from reprefix.engine.network import Shape
from reprefix.engine.options import EngineOptions

END, VOCABULARY = 256, 261
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 64, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 70},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {},
    "gemma3_text": {
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 48,
        "final_logit_softcapping": 5.0,
    },
    "phi3": {"sliding_window": 100},
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
}


def save_model(folder, family, seed=0, **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES.get(family, {}) | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start out as zeros and ones, which would hide mistakes
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(torch.bfloat16).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def prompt(length, seed=0):
    random = Random(seed)
    return tuple(random.randrange(END) for _ in range(length))


class Rig:
    """Runs jobs on a core and keeps each one's events. Free pages are filled with NaN before every step."""

    def __init__(self, folder, pages=32, clock=time.time, **options):
        self.core = Core(
            EngineOptions(str(folder), **{"cache_memory": pages * _page_bytes(folder, options)} | options),
            clock,
        )
        self.events = defaultdict(list)
        self.logits = {}  # by the tokens that they follow
        self._spy()

    def add(self, tokens, job=None, **sampling):
        settings = Sampling(**{"max_tokens": 3, "temperature": 0, "ignore_eos": True} | sampling)
        ticket = self.core.check_in(
            Job(tokens=tuple(tokens), sampling=settings, **job or {}),
            lambda event: self.events[ticket].append(event),
        )
        self.core.add(ticket)
        return ticket

    @torch.inference_mode()
    def step(self):
        cache = self.core.cache
        free = [page for page in range(cache.pool.total) if not cache.pool.is_held(page)]
        for page in free if cache.lower else ():
            cache.lower.reclaim(page)
        self.core.backend.kv[free] = torch.nan
        self.core.step()
        self.core.scheduler.check()

    def drain(self):
        while self.core.busy:
            self.step()

    def run(self, tokens, job=None, **sampling):
        ticket = self.add(tokens, job, **sampling)
        self.drain()
        return ticket

    def cached(self, ticket):
        [started] = [event for event in self.events[ticket] if isinstance(event, Started)]
        return started.cached_tokens

    def output(self, ticket, sample=0):
        return [
            event.token
            for event in self.events[ticket]
            if isinstance(event, Token) and event.sample == sample
        ]

    def rows(self, ticket):
        """The logits that each of a job's output tokens was last chosen from."""
        tokens = (*ticket.job.tokens, *self.output(ticket))
        return torch.stack([self.logits[tokens[:end]] for end in range(len(ticket.job.tokens), len(tokens))])

    def error(self, ticket, stock):
        """The largest difference from the stock model's logits, as a share of their standard deviation."""
        output = self.output(ticket)
        with torch.no_grad():
            expected = stock(torch.tensor([[*ticket.job.tokens, *output[:-1]]])).logits[0, -len(output) :]
        return ((self.rows(ticket) - expected).abs().max() / expected.std()).item()

    def _spy(self):
        sample = self.core._sample

        def record(requests, logits):
            for request, row in zip(requests, logits, strict=True):
                self.logits[tuple(request.tokens)] = row.to("cpu", torch.float64, copy=True)
            sample(requests, logits)

        self.core._sample = record


def _page_bytes(folder, options):
    shape = Shape.of(transformers.AutoConfig.from_pretrained(folder))
    itemsize = {"float64": 8, "float32": 4}.get(options.get("dtype"), 2)
    return shape.layers * shape.kv_heads * 2 * PAGE_TOKENS * shape.head_size * itemsize


def stock_model(folder, dtype=torch.float64):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa"
    ).eval()

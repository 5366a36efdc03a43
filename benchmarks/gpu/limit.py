"""The time that no engine can beat, from the card's measured rates."""

from dataclasses import dataclass
from math import ceil

import torch

from benchmarks.serving.workloads import Workload


@dataclass(frozen=True)
class Card:
    name: str
    flops: float
    bytes_per_s: float

    @classmethod
    def measure(cls) -> "Card":
        from triton.testing import do_bench

        square, long = (
            torch.randn(rows, 8192, dtype=torch.bfloat16, device="cuda") for rows in (8192, 1 << 18)
        )
        product, copy, read = (
            do_bench(work, return_mode="min") / 1000
            for work in (lambda: square @ square.T, long.clone, lambda: square[:1] @ long.T)
        )
        return cls(torch.cuda.get_device_name(), 2 * 8192**3 / product, long.nbytes / min(copy / 2, read))

    def __str__(self) -> str:
        return f"{self.name}: {self.flops / 1e12:.0f} TFLOP/s, {self.bytes_per_s / 1e12:.2f} TB/s"

    def limit(self, config, workload: Workload) -> float:
        """The first prompt, then the greater of two: reading the weights for each token that must follow
        another, and multiplying for each token that is left. Attention and the host count as free.
        """
        hidden, kv_size = config.hidden_size, config.num_key_value_heads * config.head_dim
        body = config.num_hidden_layers * hidden * (2 * hidden + 2 * kv_size + 3 * config.intermediate_size)
        token_s, step_s = 2 * body / self.flops, 2 * (body + hidden * config.vocab_size) / self.bytes_per_s
        first = workload.prefix_tokens + workload.turn_tokens
        turns = workload.conversations * workload.turns
        tokens = workload.prefixes * workload.prefix_tokens
        tokens += turns * (workload.turn_tokens + workload.output_tokens - 1)
        steps = ceil(workload.conversations / workload.clients) * workload.turns * workload.output_tokens
        return first * token_s + max((steps - 1) * step_s, (tokens - first) * token_s)

"""Chooses tokens from logits."""

from collections import Counter
from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from reprefix.chat.sampling import Sampling
from reprefix.engine.grammar import Constraint

_GREEDY_BELOW = 1e-4  # dividing by a smaller temperature would overflow


class Sampler:
    """One sample's settings and history. Its random numbers are its own, so a batch does not change them."""

    def __init__(
        self, sampling: Sampling, sample: int, prompt: Sequence[int], constraint: Constraint | None
    ) -> None:
        self.sampling = sampling
        self.random = Random(None if sampling.seed is None else f"{sampling.seed}/{sample}")
        self._constraint = constraint
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else None
        self._counts: Counter[int] = Counter()

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < _GREEDY_BELOW or self.sampling.top_k == 1

    @property
    def is_constrained(self) -> bool:
        return self._constraint is not None

    def adjust(self, logits: Tensor) -> None:
        """Apply the penalties, the bias and the grammar to one row, in place."""
        sampling = self.sampling
        if self._seen is not None:
            seen = torch.tensor(list(self._seen | self._counts.keys()), device=logits.device)
            seen = seen[seen < len(logits)]
            old, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(old > 0, old / penalty, old * penalty)
        shifts = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in self._counts.items():
                shifts[token] = (
                    shifts.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
                )
        if shifts:
            logits[list(shifts)] += logits.new_tensor(list(shifts.values()))
        if self._constraint:
            logits.masked_fill_(self._constraint.forbidden().to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self._constraint:
            self._constraint.accept(token)


def choose(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """A token for each row of float logits, which this overwrites."""
    for row, sampler in zip(logits, samplers, strict=True):
        sampler.adjust(row)
    # NumPy's argmax is vectorized, and PyTorch's on a CPU is not.
    tokens: list[int] = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
    if rows := [row for row, sampler in enumerate(samplers) if not sampler.is_greedy]:
        for row, token in zip(rows, _draw(logits[rows], [samplers[row] for row in rows]), strict=True):
            tokens[row] = token
    return tokens


def _draw(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """Temperature, then top-k, top-p and min-p, as Transformers orders them, without sorting the vocabulary.

    A draw outside the nucleus rules out every token that is no likelier, and is then drawn again.
    """
    settings = [sampler.sampling for sampler in samplers]
    for row, sampling in zip(logits, settings, strict=True):
        if 0 < sampling.top_k < len(row):
            row.masked_fill_(row < row.topk(sampling.top_k).values[-1], -torch.inf)
    temperature, top_p, min_p = logits.new_tensor([(s.temperature, s.top_p, s.min_p) for s in settings]).T
    odds = logits.div_(temperature[:, None]).softmax(-1).nan_to_num_(1.0)
    if any(sampling.min_p for sampling in settings):
        odds *= odds >= odds.amax(-1, keepdim=True) * min_p[:, None]
    tokens, pending = [0] * len(samplers), list(range(len(samplers)))
    while pending:
        running = odds.cumsum(-1)
        # Drawing from (0, 1] lands on a token that has some chance.
        draws = odds.new_tensor([[1 - samplers[row].random.random()] for row in pending])
        drawn = torch.searchsorted(running, draws * running[:, -1:]).clamp_(max=odds.shape[1] - 1)
        for row, token in zip(pending, drawn[:, 0].tolist(), strict=True):
            tokens[row] = token
        if all(settings[row].top_p == 1 for row in pending):
            break
        odds *= odds > odds.gather(1, drawn)
        likelier = odds.sum(-1)
        outside = (likelier >= top_p) & (likelier > 0) & (top_p < 1)
        pending = [row for row, again in zip(pending, outside.tolist(), strict=True) if again]
        odds, top_p = odds[outside], top_p[outside]
    return tokens

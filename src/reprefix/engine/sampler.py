"""Chooses tokens from logits, for all rows at once: each transfer makes the host wait for a GPU."""

from collections import Counter
from collections.abc import Sequence
from random import Random

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from reprefix.chat.sampling import Sampling
from reprefix.engine.batching import Indices
from reprefix.engine.grammar import Constraint

_GREEDY_BELOW = 1e-4  # dividing by a smaller temperature would overflow

Ranking = list[tuple[int, float]]  # tokens and their logprobs: the chosen one, then the likeliest


class Sampler:
    """One sample's settings and history. Its random numbers are its own, so a batch does not change them."""

    def __init__(
        self, sampling: Sampling, sample: int, prompt: Sequence[int], constraint: Constraint | None
    ) -> None:
        self.sampling = sampling
        self.random = Random(None if sampling.seed is None else f"{sampling.seed}/{sample}")
        self.constraint = constraint
        self._prompt = np.unique(np.array(prompt if sampling.repetition_penalty != 1 else (), np.int64))
        self._counts: Counter[int] = Counter()

    @property
    def is_greedy(self) -> bool:
        return self.sampling.temperature < _GREEDY_BELOW or self.sampling.top_k == 1

    def seen(self) -> Indices:
        """The tokens that the repetition penalty applies to. Some may come twice."""
        return np.concatenate((self._prompt, np.fromiter(self._counts, np.int64)))

    def shifts(self) -> dict[int, float]:
        """What the bias and the other penalties add to each token's logit."""
        presence, frequency = self.sampling.presence_penalty, self.sampling.frequency_penalty
        shifts = dict(self.sampling.logit_bias)
        for token, count in self._counts.items() if presence or frequency else ():
            shifts[token] = shifts.get(token, 0) - presence - frequency * count
        return shifts

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        if self.constraint:
            self.constraint.accept(token)


def decide(logits: Tensor, samplers: Sequence[Sampler]) -> list[tuple[int, Ranking]]:
    """Each row's token, and if it is asked for, its ranking before penalties and temperature."""
    counts = {row: n for row, sampler in enumerate(samplers) if (n := sampler.sampling.logprobs) is not None}
    if not counts:
        return [(token, []) for token in choose(logits, samplers)]
    logprobs = torch.stack([logits[row] for row in counts]).log_softmax(-1)
    likeliest = logprobs.topk(min(max(counts.values()), logits.shape[1])).indices
    tokens = choose(logits, samplers)
    ranked = torch.cat((likeliest.new_tensor([[tokens[row]] for row in counts]), likeliest), dim=1)
    rows = zip(counts, ranked.tolist(), logprobs.gather(1, ranked).tolist(), strict=True)
    rankings = {row: list(zip(*columns, strict=True))[: 1 + counts[row]] for row, *columns in rows}
    return [(token, rankings.get(row, [])) for row, token in enumerate(tokens)]


def adjust(logits: Tensor, samplers: Sequence[Sampler]) -> None:
    """Apply the penalties, the biases and the grammars, in place."""
    # The host's part comes first, while a GPU still computes the logits.
    width, rows = logits.shape[1], list(enumerate(samplers))
    penalties = {row: s.sampling.repetition_penalty for row, s in rows if s.sampling.repetition_penalty != 1}
    seen = [samplers[row].seen() + row * width for row in penalties]
    shifts = {row * width + token: shift for row, s in rows for token, shift in s.shifts().items()}
    masks = {row: s.constraint.forbidden() for row, s in rows if s.constraint}
    if penalties:
        places = _places(np.concatenate(seen), logits)
        penalty = logits.new_tensor(np.repeat(list(penalties.values()), [len(tokens) for tokens in seen]))
        old = logits[places]
        logits[places] = torch.where(old > 0, old / penalty, old * penalty)
    if shifts:
        logits[_places(np.fromiter(shifts, np.int64), logits)] += logits.new_tensor(list(shifts.values()))
    for row, mask in masks.items():
        logits[row].masked_fill_(mask.to(logits.device, non_blocking=True), -torch.inf)


def _places(flat: Indices, logits: Tensor) -> tuple[Tensor, ...]:
    return torch.from_numpy(np.stack(np.divmod(flat, logits.shape[1]))).to(logits.device).unbind()


def choose(logits: Tensor, samplers: Sequence[Sampler]) -> list[int]:
    """A token for each row of float logits, which this overwrites."""
    adjust(logits, samplers)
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
    kept = [sampling.top_k if 0 < sampling.top_k < logits.shape[1] else 0 for sampling in settings]
    if any(kept):
        floors = pad(logits.topk(max(kept)).values, (1, 0), value=-torch.inf)[range(len(kept)), kept]
        logits.masked_fill_(logits < floors[:, None], -torch.inf)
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

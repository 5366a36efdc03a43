"""How a reply's tokens are chosen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from reprefix.errors import InvalidInputError

MAX_SAMPLES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000

_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, 2**63 - 1),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (0, 2**63 - 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "n": (1, MAX_SAMPLES),
    "logprobs": (0, MAX_LOGPROBS),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    max_tokens: int | None = None  # None runs to the end of the context; 0 only computes the prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise InvalidInputError(f"{name} must be between {low} and {high}, not {value}", name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise InvalidInputError("each logit_bias must be between -100 and 100", "logit_bias")
        if len(self.stop) > MAX_STOP_STRINGS or not all(0 < len(s) <= MAX_STOP_CHARACTERS for s in self.stop):
            raise InvalidInputError(
                f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_CHARACTERS} characters",
                "stop",
            )

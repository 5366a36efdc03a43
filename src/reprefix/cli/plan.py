"""`reprefix plan`: memory, cost and capacity."""

import atexit
import gc
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from reprefix.errors import InvalidInputError
from reprefix.plan import text
from reprefix.plan.memory import DTYPE_BITS, Shape, footprint
from reprefix.sizes import parse_bytes, parse_count


class _Typed(click.ParamType):  # type: ignore[type-arg]  # not generic in older clicks
    """A number as people type it, within bounds."""

    def __init__(
        self, name: str, parse: Callable[[str], float], least: float, most: float = math.inf
    ) -> None:
        self.name, self._parse, self._least, self._most = name, parse, least, most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            number = self._parse(str(value).strip())
        except ValueError as error:
            self.fail(
                str(error) if isinstance(error, InvalidInputError) else f"{value!r} is not a {self.name}"
            )
        if not (math.isfinite(number) and self._least <= number <= self._most):
            upper = f" and at most {self._most:g} (or {self._most:.0%})" if self._most < math.inf else ""
            self.fail(f"{value!r} must be at least {self._least:g}{upper}")
        return number


def _parse_usd(typed: str) -> float:
    amount = typed.removeprefix("$")
    return parse_count(amount) if "," in amount or amount[-1:].isalpha() else float(amount)


_COUNT, _SIZE = _Typed("count", parse_count, 1), _Typed("size", parse_bytes, 0)
_RATE = _Typed("rate", lambda typed: float(typed[:-1]) / 100 if typed.endswith("%") else float(typed), 0, 1)
_USD = _Typed("price", _parse_usd, 0)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _show(as_json: bool, document: dict[str, Any], lines: Iterable[str]) -> None:
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(map(str.rstrip, lines)))


def _skip_garbage_collection() -> None:
    """Walking a large library's objects, as they load and again at exit, takes a quarter of a short run."""
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    atexit.register(gc.freeze)


@click.group("plan")
def command() -> None:
    """Work out KV memory, cost, and hit rate by cache size."""


@command.command()
@click.argument("model", required=False)
@click.option("--layers", type=_COUNT, help="Layers, in place of MODEL.")
@click.option("--kv-heads", type=_COUNT, help="Key-value heads in each layer.")
@click.option("--head-dim", type=_COUNT, help="The size of a head.")
@click.option("--window", type=_COUNT, help="A sliding window on every layer, in tokens.")
@click.option("--tokens", type=_COUNT, help="Tokens in a sequence.  [default: the model's context, or 8192]")
@click.option("--dtype", type=click.Choice(list(DTYPE_BITS), False), default="bfloat16", help="Of the KV.")
@click.option("--memory", type=_SIZE, help="Memory for weights and KV, such as 24GiB.")
@click.option("--weights", type=_SIZE, help="The size of the weights.  [default: worked out from MODEL]")
@_json_option
def memory(
    model: str | None,
    layers: int | None,
    kv_heads: int | None,
    head_dim: int | None,
    window: int | None,
    tokens: int | None,
    dtype: str,
    memory: int | None,
    weights: int | None,
    as_json: bool,
) -> None:
    """KV memory for MODEL: a name on the Hugging Face hub, a folder or a config.json."""
    if model and not (layers or kv_heads or head_dim):
        _skip_garbage_collection()
        from reprefix.plan.config import read_shape

        shape = read_shape(model)
    elif layers and kv_heads and head_dim and not model:
        shape = Shape.of_heads(layers, kv_heads, head_dim)
    else:
        raise click.UsageError("give either MODEL, or all of --layers, --kv-heads and --head-dim")
    if window:
        shape = shape.with_window(window)
    if weights is not None:
        shape = replace(shape, weight_bytes=weights)
    found = footprint(shape, tokens or shape.context_tokens or 8192, DTYPE_BITS[dtype], memory)
    _show(as_json, asdict(found), text.memory_lines(found, memory))


@command.command()
@click.option("--model", required=True, help="The model, whose rules and prices apply.")
@click.option("--prefix-tokens", type=_COUNT, required=True, help="Tokens that requests share.")
@click.option("--requests-per-day", type=_COUNT, required=True)
@click.option("--hit-rate", type=_RATE, help="A measured one.  [default: expected from the request rate]")
@click.option("--prefixes", type=_COUNT, default="1", help="Different prefixes that share the requests.")
@click.option("--input-price", type=_USD, help="Dollars a million tokens.  [default: the published price]")
@click.option("--training-cost", type=_USD, help="Dollars to fine-tune a model.")
@click.option("--removed-tokens", type=_COUNT, help="Prefix tokens that fine-tuning would remove.")
@click.option("--tuned-price", type=_USD, help="The tuned model's --input-price.  [default: the same]")
@click.option(
    "--rules",
    "rules_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TOML file that amends the caching rules.",
)
@_json_option
def cost(
    model: str,
    prefix_tokens: int,
    requests_per_day: int,
    hit_rate: float | None,
    prefixes: int,
    input_price: float | None,
    training_cost: float | None,
    removed_tokens: int | None,
    tuned_price: float | None,
    rules_file: Path | None,
    as_json: bool,
) -> None:
    """What a prefix costs without caching, and with each way to cache it."""
    _skip_garbage_collection()
    from reprefix.plan.cost import Estimate, Traffic, estimate, fine_tuning, rules_and_price
    from reprefix.providers import Rulebook

    book = Rulebook(rules_file)

    def priced(tokens: int, usd_per_million: float | None) -> Estimate:
        rules, price = rules_and_price(book, model, tokens, usd_per_million)
        return estimate(Traffic(tokens, requests_per_day, prefixes), rules, price, hit_rate)

    found = priced(prefix_tokens, input_price)
    if training_cost is not None or removed_tokens or tuned_price is not None:
        if training_cost is None or not removed_tokens or removed_tokens > prefix_tokens:
            raise click.UsageError(
                "fine-tuning needs --training-cost, and --removed-tokens within the prefix"
            )
        tuned = priced(prefix_tokens - removed_tokens, input_price if tuned_price is None else tuned_price)
        found = replace(found, fine_tuning=fine_tuning(found, tuned, training_cost))
    _show(as_json, asdict(found), text.cost_lines(found))


@command.command()
@click.argument("trace")
@click.option("--tokens", type=_COUNT, help="One cache size, such as 5M.  [default: the whole curve]")
@click.option("--block-tokens", type=_COUNT, help="Tokens behind each id of a trace.  [default: inferred]")
@_json_option
def capacity(trace: str, tokens: int | None, block_tokens: int | None, as_json: bool) -> None:
    """Hit rate against cache size. TRACE is a Mooncake-form trace, or any log that the audit reads."""
    from reprefix.plan.capacity import curve, replay
    from reprefix.plan.traces import read_prompts

    prompts, notes = read_prompts(trace, block_tokens)
    points = [replay(prompts, tokens)] if tokens else curve(prompts)
    total = sum(prompt.tokens for prompt in prompts)
    result = asdict(points[0]) if tokens else {"curve": list(map(asdict, points))}
    heading = [f"{len(prompts):,} requests, {total:,} prompt tokens.", *notes, ""]
    document = {"requests": len(prompts), "prompt_tokens": total, **result, "notes": notes}
    _show(as_json, document, [*heading, *text.capacity_lines(points, complete=not tokens)])

import random

import pytest

from reprefix.formats import FORMATS, mark
from reprefix.providers import Cache, Chain, Price, Rulebook

SONNET = "cost --model claude-sonnet-4-5 --prefix-tokens 3k"


def by_name(found):
    return {strategy["name"]: strategy for strategy in found["strategies"]}


@pytest.mark.parametrize("rate", ["0.9", "90%"])
def test_the_textbook_sum(plan, rate):
    found = plan(f"{SONNET} --requests-per-day 50,000 --hit-rate {rate}")
    assert found["uncached_usd_per_day"] == pytest.approx(450)
    assert found["cached_usd_per_day"] == pytest.approx(96.75)
    assert found["cached_usd_per_year"] == pytest.approx(96.75 * 365)
    assert "$96.75" in plan(f"{SONNET} --requests-per-day 50k --hit-rate {rate}", text=True)


@pytest.mark.parametrize(("name", "ttl_s"), [("5m entries", 300), ("1h entries", 3600)])
def test_the_formula_agrees_with_the_cache_model(plan, name, ttl_s):
    rules = Rulebook().find("claude-sonnet-4-5")
    request = FORMATS["anthropic"].parse({"messages": [{"role": "user", "content": "text"}]})
    chain = Chain.of(FORMATS["anthropic"].parse(mark(request, {0: ttl_s})), rules, prompt_tokens=3000)
    cache, price, gaps, now, spent = Cache(), Price.from_rules(rules, 3e-6), random.Random(0), 0.0, 0.0
    for _ in range(20_000):
        now += gaps.expovariate(40 / 86_400)
        spent += price.input_cost(cache.send(chain, now).usage)
    expected = by_name(plan(f"{SONNET} --requests-per-day 40"))[name]
    assert expected["usd_per_day"] == pytest.approx(spent / 20_000 * 40, rel=0.03)


def test_break_even_is_where_caching_costs_the_same(plan):
    short = by_name(plan(f"{SONNET} --requests-per-day 100 --prefixes 100"))["5m entries"]
    assert short["break_even_hit_rate"] == pytest.approx(0.25 / 1.15)
    even = plan(f"{SONNET} --requests-per-day {round(short['break_even_requests_per_day'])} --prefixes 100")
    assert even["cached_usd_per_day"] == pytest.approx(even["uncached_usd_per_day"], rel=1e-3)


def test_keeping_warm_costs_at_least_a_ping_for_each_lifetime(plan):
    warm = by_name(plan(f"{SONNET} --requests-per-day 1"))["5m entries, kept warm"]
    assert warm["usd_per_day"] == pytest.approx(86_400 / 270 * 3000 * 0.3e-6, rel=0.01)


def test_misses_that_are_not_expiry_stay_under_every_lifetime(plan):
    found = plan(f"{SONNET} --requests-per-day 50k --hit-rate 0.9")["strategies"]
    assert [way["usd_per_day"] for way in found] == pytest.approx([96.75, 130.5, 96.75])
    bursty = plan(f"{SONNET} --requests-per-day 5 --hit-rate 0.8")["strategies"]
    assert [way["hit_rate"] for way in bursty] == [0.8, 0.8, 1]


def test_a_model_of_ones_own(plan, tmp_path):
    rules = "matching = 'prefix'\nminimum_tokens = 0\nread = 0.5\nlifetimes = [{name = '1m', seconds = 60}]"
    (tmp_path / "rules.toml").write_text(f"[provider.acme]\nmodels = 'acme'\n{rules}")
    line = "cost --model acme-1 --prefix-tokens 1k --requests-per-day 1k --hit-rate 1 --input-price 2"
    assert "--rules" in plan(line, fails=True)
    assert plan(f"{line} --rules", tmp_path / "rules.toml")["cached_usd_per_day"] == pytest.approx(1)


def test_gemini_pays_rent(plan):
    found = plan(
        "cost --model gemini-2.5-pro --prefix-tokens 100k --requests-per-day 100 --input-price $1.25"
    )
    stored = by_name(found)["explicit cache"]
    assert stored["storage_usd_per_day"] == pytest.approx(0.1 * 4.5 * 24)
    assert stored["usd_per_day"] == pytest.approx(10.8 + 1.25)
    assert stored["break_even_requests_per_day"] == pytest.approx(96)


def test_a_prefix_under_the_minimum_saves_nothing(plan):
    found = plan("cost --model claude-haiku-4-5 --prefix-tokens 3k --requests-per-day 50k --hit-rate 1")
    assert found["cached_usd_per_day"] == found["uncached_usd_per_day"]
    assert "minimum of 4,096" in found["strategies"][0]["name"]


def test_fine_tuning_is_held_against_the_cheapest_caching(plan):
    line = f"{SONNET} --requests-per-day 50k --training-cost $3,000 --removed-tokens 2900"
    assert plan(line)["fine_tuning"] == pytest.approx(
        {"usd_per_day": 15, "saved_usd_per_day": 30, "payback_days": 100}
    )
    assert "never pays back" in plan(f"{line} --tuned-price 12", text=True)
    assert "--removed-tokens" in plan(f"{SONNET} --requests-per-day 1 --training-cost 5", fails=True)


@pytest.mark.parametrize("model", ["claude-sonet-4-5", "cluade-sonnet-4.5"])
def test_a_misspelt_model_gets_suggestions(plan, model):
    error = plan(f"cost --model {model} --prefix-tokens 3k --requests-per-day 1", fails=True)
    assert "Did you mean claude-sonnet-4-5" in error


@pytest.mark.parametrize("rate", ["90", "-0.1", "nan", "most"])
def test_a_rate_is_a_share(plan, rate):
    assert "--hit-rate" in plan(f"{SONNET} --requests-per-day 1 --hit-rate {rate}", fails=True)

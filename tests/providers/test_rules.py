import pytest

from reprefix.chat.usage import Receipt, Usage
from reprefix.errors import InvalidInputError
from reprefix.providers import Rulebook, find_price, tier_of

BOOK = Rulebook()
DECEMBER = 1_796_200_000


def price(model, **options):
    return find_price(model, BOOK.find(model) or BOOK.named("self-hosted"), **{"at": DECEMBER} | options)


def amended(tmp_path, text):
    path = tmp_path / "rules.toml"
    path.write_text(text, encoding="utf-8")
    return Rulebook(path)


@pytest.mark.parametrize(
    ("model", "provider", "matching", "minimum"),
    [
        ("claude-opus-5", "anthropic", "breakpoints", 512),
        ("claude-haiku-5-5", "anthropic", "breakpoints", 512),
        ("claude-sonnet-5", "anthropic", "breakpoints", 1024),
        ("claude-opus-4-8", "anthropic", "breakpoints", 1024),
        ("claude-opus-4-7", "anthropic", "breakpoints", 2048),
        ("claude-3-5-haiku-20241022", "anthropic", "breakpoints", 2048),
        ("anthropic/Claude-Opus-4.6", "anthropic", "breakpoints", 4096),
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", "anthropic", "breakpoints", 4096),
        ("gpt-5-2025-08-07", "openai", "prefix", 1024),
        ("o3-mini", "openai", "prefix", 1024),
        ("gpt-5.6-sol", "openai", "message-ends", 1024),
        ("openai/gpt-6.1-sol", "openai", "message-ends", 1024),
        ("gemini-2.5-pro", "gemini", "prefix", 2048),
        ("gemini-3.1-pro-preview", "gemini", "prefix", 4096),
        ("deepseek-chat", "deepseek", "prefix", 128),
    ],
)
def test_rules_follow_the_name(model, provider, matching, minimum):
    rules = BOOK.find(model)
    assert (rules.provider, rules.matching, rules.minimum_tokens) == (provider, matching, minimum)
    assert rules.checked and rules.source.startswith("https://")


@pytest.mark.parametrize("model", ["llama-3", "openai/gpt-oss-20b", "deepseek-ai/DeepSeek-V4", ""])
def test_open_weights_have_no_provider(model):
    assert BOOK.find(model) is None


def test_the_host_decides_for_an_unknown_name():
    assert BOOK.find("my-deployment", "acme.openai.azure.com").provider == "openai"


def test_a_file_amends_providers_and_models(tmp_path):
    book = amended(
        tmp_path,
        """\ufeff
        [provider.anthropic]
        minimum_tokens = 7
        [provider.acme]
        models = "^acme-"
        matching = "prefix"
        minimum_tokens = 64
        read = 0.5
        lifetimes = [{ name = "1m", seconds = 60 }]
        [[model]]
        models = "acme-large"
        usd_per_million = { input = 2, output = 8 }
        """,
    )
    assert book.find("claude-haiku-4-5").minimum_tokens == 7
    assert find_price("acme-small", book.find("acme-small")) is None
    found = find_price("acme-large", book.find("acme-large"))
    assert found.cost(Usage(fresh=10**6, read=10**6, output=10**6)) == pytest.approx(2 + 1 + 8)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[provider.openai]\nminimum = 3", "minimum"),
        ("[provider.openai]\nread = -1", "read"),
        ("[provider.new]\nread = 1", "matching"),
        ("[[model]]\nread = 1", "models"),
        ("[[model]]\nmodels = '('", "unterminated"),
        ("[[model]]\nmodels = 3", "not valid"),
        ("[providers.openai]", "providers"),
        ("= 3", "line 1"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, text, named):
    with pytest.raises(InvalidInputError, match=named):
        amended(tmp_path, text)


def test_an_unknown_provider_lists_the_known():
    with pytest.raises(InvalidInputError, match="anthropic"):
        BOOK.named("antropic")


def test_written_tokens_are_priced_once():
    cost = price("claude-3-7-sonnet-20250219").cost(Usage(fresh=3, read=0, written=12_304, output=550))
    assert round(cost, 4) == 0.0544


def test_long_lifetimes():
    assert price("claude-sonnet-4-5").write_long == pytest.approx(6e-6)
    assert price("gpt-5.6").write_long == pytest.approx(2.5 * price("gpt-5.6").input)


def test_tiers_dates_and_regions():
    assert price("claude-sonnet-4-5", prompt_tokens=200_000).input == pytest.approx(3e-6)
    assert price("claude-sonnet-4-5", prompt_tokens=200_001).input == pytest.approx(6e-6)
    assert price("claude-sonnet-4-5", tier="batch").read == pytest.approx(0.15e-6)
    assert price("claude-sonnet-4-5", tier="batch", at=1_760_000_000).read == pytest.approx(0.15e-6)
    assert price("claude-sonnet-4-6", tier="us").input == pytest.approx(3.3e-6)
    assert price("us.anthropic.claude-sonnet-4-5-20250929-v1:0").input == pytest.approx(3.3e-6)
    assert price("gpt-5.6", at=DECEMBER - 30 * 86400).input < price("gpt-5.6").input


@pytest.mark.parametrize(
    "model", ["claude-unheard-of", "gpt-9", "meta-llama/Llama-3.3-70B-Instruct", "gpt-oss-120b"]
)
def test_no_price_is_invented(model):
    assert price(model) is None


@pytest.mark.parametrize(
    ("receipt", "times"),
    [
        (Receipt(service_tier="standard", speed="fast"), 2),
        (Receipt(speed="fast", inference_geo="us"), 2.2),
        (Receipt(service_tier="batch", inference_geo="us"), 0.55),
    ],
)
def test_premiums_and_discounts_stack(receipt, times):
    model, at = "claude-opus-5", 1_798_000_000
    rules = Rulebook().find(model)
    price = find_price(model, rules, at=at, tier=tier_of(receipt))
    assert price.read == pytest.approx(times * find_price(model, rules, at=at).read)


def test_azure_keeps_entries_in_memory():
    book = Rulebook()
    assert [book.find("gpt-5.2", host).default.name for host in ("", "a.openai.azure.com")] == [
        "24h",
        "in_memory",
    ]

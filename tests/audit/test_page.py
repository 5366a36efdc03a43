"""The HTML report, in Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.audit import sample
from tests.audit.exchanges import Traffic, exchange
from tests.diagnosis.prompts import Prompt


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "these tests need Chromium, which `make test` installs"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def opened(browser, log, run, tmp_path):
    """Opens the page of some records. It must load nothing else, and report no error."""
    context, events = browser.new_context(), []

    def opened(records, width=1100):
        result = run(log(records), "--html", tmp_path / "page.html")
        assert result.exit_code == 0, result.output
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield opened
    context.close()
    assert events == ["request"]


def test_the_page_shows_cost_place_and_change(opened, report, tmp_path):
    page = opened(sample.records())
    found = report(tmp_path / "log.jsonl")
    assert page.locator(".figures dd").first.inner_text() == f"${found['summary']['spent_usd']:.2f}"
    assert page.locator(".findings li").count() == len(found["findings"])
    assert page.locator("svg").count() == 2 and page.locator(".template").count() == 3
    template = found["templates"][0]
    miss, section = template["misses"][0], page.locator("#template-1")
    bar, reused = (section.locator(part).first.bounding_box() for part in (".bar", ".bar .reused"))
    share = template["read_tokens"] / template["prompt_tokens"]
    assert reused["width"] / bar["width"] == pytest.approx(share, abs=0.01)
    mark = section.locator(".break").first
    place = (mark.bounding_box()["x"] - bar["x"]) / bar["width"]
    assert place == pytest.approx(miss["break_tokens"] / miss["prompt_tokens"], abs=0.01)
    assert mark.inner_text() == f"system[0].text, character {miss['offset']}"
    was, now = (section.locator(tag).first.inner_text() for tag in ("del", "ins"))
    assert was != now and was in miss["before"] and now in miss["after"]


@pytest.mark.parametrize("width", [375, 1100])
def test_nothing_overflows(opened, width):
    page = opened((record | {"template": record["template"] * 20} for record in sample.records(6)), width)
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_logged_text_stays_text(opened):
    hostile = '"></div><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}'
    traffic = Traffic()
    for number in range(2):
        traffic.send(Prompt((f"9:4{number}{hostile} {Prompt().system[0]}",)), 9 * number, template=hostile)
    page = opened([*traffic.records, exchange("self-hosted", Prompt(model=hostile), 50, (10, 0))])
    assert page.locator("img, script").count() == 0
    assert all(
        hostile in page.locator(part).first.inner_text() for part in (".template h3", ".diff", "footer")
    )


@pytest.mark.parametrize(
    "records",
    [[{"prompt_tokens": 9}], [{"prompt": "a"}] * 3, [{"input_tokens": 0, "model": "claude-opus-4-5"}]],
)
def test_a_sparse_log_gets_a_page_too(opened, records):
    text = opened(records).locator("body").inner_text()
    assert "request" in text and "None" not in text and "nan" not in text

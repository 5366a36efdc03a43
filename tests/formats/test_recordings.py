"""Real requests, replies and streams."""

import gzip
import json

import pytest

from reprefix.errors import UnsupportedError
from reprefix.formats import FORMATS, Meter, check_markers, detect, mark
from reprefix.formats.segments import TTLS
from reprefix.formats.serving import APIS
from tests.formats.bodies import identities


def read_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def calls(shared):
    patterns = ("wire/*", "recordings/*/*", "logs/requests/*-*")
    exchanges = [
        each for pattern in patterns for file in shared.glob(f"data/{pattern}") for each in read_lines(file)
    ]
    found = [(detect(each["url"], each["request"]), each) for each in exchanges if each["request"]]
    return [(form.parse(each["request"], each["url"]), each) for form, each in found if form]


def test_every_request_parses_and_is_known_by_its_shape_alone(calls):
    assert len(calls) > 350
    for request, _ in calls:
        check_markers(request)
        assert request.model and request.segments
        assert detect("", request.body).name == request.format


def test_a_marker_fits_wherever_one_is_said_to(calls):
    for request, _ in calls:
        form = FORMATS[request.format]
        places = [index for index, segment in enumerate(request.segments) if segment.markable]
        if places:
            marked = form.parse(mark(request, dict.fromkeys(places, min(TTLS[form.marker_style].values()))))
            assert identities(marked) == identities(request)
            assert {marker.segment for marker in marked.markers} >= set(places)


def test_every_accepted_request_runs_or_is_refused_by_name(calls):
    refused = []
    for request, exchange in calls:
        direct = request.format == "gemini" or "model" in request.body
        if exchange["status"] == 200 and direct and "cachedContents" not in exchange["url"]:
            try:
                APIS[request.format].read(request.body, exchange["url"])
            except UnsupportedError as error:
                refused.append(error.path)
    assert all(refused)
    assert len(refused) < len(calls) / 10


@pytest.mark.parametrize("folder", ["recordings", "logs/requests"])
def test_usage_agrees_with_the_index(shared, folder):
    for listed in read_lines(shared / "data" / folder / "index.jsonl"):
        exchanges = read_lines(shared / "data" / folder / listed["file"])
        for exchange, expected in zip(exchanges, listed["prompt_read_write"], strict=True):
            (meter := Meter()).feed((exchange["sse"] or json.dumps(exchange["response"])).encode())
            if expected and sum(expected[1:]) > expected[0]:  # one span, reported as both written and read
                expected[1] = 0
            usage = meter.receipt.usage
            assert (usage and [usage.prompt, usage.read or 0, usage.all_written]) == expected

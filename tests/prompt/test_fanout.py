import asyncio

import anthropic
import pytest

from benchmarks.mock.server import Provider, serving
from reprefix import Prompt
from reprefix.prompt import fan_out
from tests.prompt.material import MODELS, POLICY


def questions(api, document=POLICY, count=5, **options):
    return [getattr(Prompt(document).user(f"Why {n}?"), api)(MODELS[api], **options) for n in range(count)]


async def started_together(requests, **options):
    """The size of each wave of requests that were open at once."""
    waves = []

    async def send(**request):
        if not waves or waves[-1][1].done():
            waves.append([0, asyncio.ensure_future(asyncio.sleep(0.05))])
        waves[-1][0] += 1
        await waves[-1][1]
        return request

    assert await fan_out(send, requests, **options) == requests
    return [size for size, _ in waves]


async def test_each_prefix_is_written_once_at_the_provider():
    provider = Provider(latency_s=0.05)
    requests = [*questions("anthropic", max_tokens=5), *questions("anthropic", POLICY[9:], max_tokens=5)]
    async with (
        serving(provider.app()) as url,
        anthropic.AsyncAnthropic(base_url=url, api_key="key") as client,
    ):
        replies = await fan_out(client.messages.create, requests)
    assert [reply.usage.cache_read_input_tokens > 0 for reply in replies] == [False, *[True] * 4] * 2


@pytest.mark.parametrize("api", MODELS)
async def test_one_leader_for_each_prefix_and_then_all_the_rest(api):
    assert await started_together([*questions(api), *questions(api, POLICY[9:])]) == [2, 8]


@pytest.mark.parametrize("api", MODELS)
async def test_nobody_waits_for_a_prefix_too_short_to_cache(api):
    assert await started_together(questions(api, "Be brief.")) == [5]


async def test_a_failure_is_raised_and_nothing_is_left_running():
    async def send(**request):
        await asyncio.sleep(0 if "Why 0?" in str(request) else 60)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await fan_out(send, questions("anthropic"))
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == {asyncio.current_task()}

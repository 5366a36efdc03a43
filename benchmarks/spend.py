"""Input cost through the proxy, relative to no caching, beside the floor, the forecast and LiteLLM.

python -m benchmarks.spend [workloads | shapes | client_markers | traces] [--data FOLDER] [--litellm PATH]
"""

import argparse
import asyncio
import os
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from benchmarks import traffic
from benchmarks.gateways import KEY, litellm
from benchmarks.mock import anthropic, openai
from benchmarks.mock.rig import direct, path_of, proxied
from benchmarks.shapes import DAY_S, Shapes
from reprefix import formats
from reprefix.audit.forecast import Forecast
from reprefix.chat.usage import Usage
from reprefix.providers import Rulebook

APIS = {
    "Anthropic": lambda body: body,
    "GPT-5.6 Chat": traffic.as_chat,
    "GPT-5.6 Responses": traffic.as_responses,
}
AMPLE_USD = 1e6
WELL_MARKED = ("agent", "rag", "document", "fan_out")
_MARKERS = {ttl: {"cache_control": {"type": "ephemeral", "ttl": ttl}} for ttl in ("5m", "1h")}


def prompt_of(body):
    return anthropic.read(body, "") if path_of(body) == "/v1/messages" else openai.read(body, "")[0]


def forecast(calls, convert, options):
    """The forecast from a log of these calls that has their prompt totals."""
    forecaster, rulebook = Forecast(), Rulebook()
    for call in calls:
        body = convert(call.body)
        request, usage = formats.detect(path_of(body)).parse(body), Usage(fresh=prompt_of(body).tokens)
        rules = rulebook.find(request.model)
        forecaster.add(request, rules, start=call.time, ttft_s=1e-4, scope="", usage=usage, price=None)
    return next(each.input_tokens for each in forecaster.result()[1:] if each.options == options)


def marked(ttl):
    return lambda body: body | _MARKERS[ttl]


async def measure(name, calls, convert, peer=None):
    repair = calls[0].ideal is not None
    plain = sum(prompt_of(convert(call.body)).tokens for call in calls)
    floor = traffic.floor([prompt_of(convert(call.ideal or call.body)) for call in calls])
    async with direct() as rig:
        automatic = await rig.play(calls, marked("5m") if convert is APIS["Anthropic"] else convert)
    async with proxied(repair=repair) as rig:
        ours = await rig.play(calls, convert)
        assert not rig.provider.refusals
    theirs = None
    if peer:
        peer.provider.entries.clear()
        theirs = await peer.play(calls, convert, KEY)
    error = forecast(calls, convert, "--repair" * repair) / ours - 1
    costs = " | ".join(
        "" if cost is None else f"{cost / plain:.3f}" for cost in (automatic, theirs, ours, floor)
    )
    print(f"| {name} | {costs} | {ours / floor:.3f} | {error:+.1%} |", flush=True)


async def table(cases, apis, peer=None):
    for api in apis:
        print(f"\n| {api} | Automatic | LiteLLM | reprefix | Floor | Over floor | Forecast |\n{'|---' * 7}|")
        for name, calls in cases.items():
            await measure(name, calls, APIS[api], peer if api == "Anthropic" else None)


async def workloads(arguments):
    made = traffic.Workloads.from_folder(arguments.data, arguments.seed)
    async with AsyncExitStack() as stack:
        peer = None
        if arguments.litellm:
            rig = await stack.enter_async_context(direct())
            url, _ = await stack.enter_async_context(litellm(arguments.litellm, rig.url))
            # As slow as a real first token: a burst takes LiteLLM a while to pass on.
            peer = replace(rig, url=url, burst_latency_s=1.0)
        await table(
            {name.replace("_", "-"): getattr(made, name)() for name in made.NAMES}, arguments.api, peer
        )


async def shapes(arguments):
    """The floor knows no expiry, so long pauses put it out of reach."""
    await table(Shapes.from_folder(arguments.data, arguments.seed).cases(arguments.data), arguments.api)


def well_marked(name, api):
    """How a careful client sends a workload: a marker on the part that repeats, and on a growing end."""
    is_claude = api == "Anthropic"
    marker = _MARKERS["5m"] if is_claude else {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def convert(body):
        if name == "document":
            document, question = body["messages"][0]["content"]
            body = APIS[api](traffic.request(document | marker, question))
        else:
            body = APIS[api](body | {"system": [traffic.text(body["system"]) | marker]})
        if name == "agent":
            return body | marker if is_claude else body
        return body if is_claude else body | {"prompt_cache_options": {"mode": "explicit"}}

    return convert


async def client_markers(arguments):
    made = traffic.Workloads.from_folder(arguments.data, arguments.seed)
    print(f"| Proxied over direct | {' | '.join(arguments.api)} |\n|---{'|---' * len(arguments.api)}|")
    for name in WELL_MARKED:
        calls, ratios = getattr(made, name)(), []
        for api in arguments.api:
            async with direct() as alone, proxied() as rig:
                convert = well_marked(name, api)
                ratios.append(await rig.play(calls, convert) / await alone.play(calls, convert))
        print(f"| {name} | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")


async def traces(arguments):
    chains = list(traffic.claude_code(arguments.data))
    plain = sum(
        len(block["content"][0]["text"]) // 4
        for calls in chains
        for c in calls
        for block in c.body["messages"]
    )
    in_turn = traffic.then(*chains, pause_s=DAY_S)
    orders = {"one after another": in_turn, "all at once": traffic.mixed(*chains)}
    print("| Policy | Conversations | Cost |\n|---|---|---|")
    for ttl in ("5m", "1h"):
        async with direct() as rig:
            print(
                f"| always {ttl} | any order | {await rig.play(in_turn, marked(ttl)) / plain:.4f} |",
                flush=True,
            )
    for name, usd in (("reprefix", 0), ("reprefix --keep-warm", AMPLE_USD)):
        for order, calls in orders.items():
            async with proxied(keep_warm_usd_per_day=usd) as rig:
                print(f"| {name} | {order} | {await rig.play(calls) / plain:.4f} |", flush=True)
        async with proxied(keep_warm_usd_per_day=usd) as rig:
            for index, calls in enumerate(chains):
                await rig.play(calls, key=f"key-{index}")
                await rig.wait(DAY_S)
            print(f"| {name} | each under its own key | {rig.provider.cost / plain:.4f} |", flush=True)


def main():
    parts = {part.__name__: part for part in (workloads, shapes, client_markers, traces)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", default="workloads", choices=parts)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("REPREFIX_TEST_DATA", "."), "data"))
    parser.add_argument("--litellm", help="its executable, from an environment of its own")
    parser.add_argument("--api", nargs="+", choices=APIS, default=list(APIS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    asyncio.run(parts[arguments.part](arguments))


if __name__ == "__main__":
    main()

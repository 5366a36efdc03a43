"""Traffic for the spend benchmark, in Anthropic's form and without markers, and the least it could cost."""

import gzip
import json
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

from benchmarks.mock.ledger import MINIMUM_TOKENS, READ_PRICE, WRITE_PRICE

CLAUDE, GPT = "claude-sonnet-4-6", "gpt-5.6"


@dataclass(frozen=True)
class Call:
    """Calls with one time are sent together. `ideal` is the request as a careful client would build it."""

    time: float
    body: dict
    ideal: dict | None = None


def text(content):
    return {"type": "text", "text": content}


def request(*blocks, **fields):
    return {
        "model": CLAUDE,
        "max_tokens": 16,
        **fields,
        "messages": [{"role": "user", "content": list(blocks)}],
    }


def paced(bodies, pause_s=5.0):
    return [Call(index * pause_s, body) for index, body in enumerate(bodies)]


def read_lines(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


class Workloads:
    """Each method makes one workload. The defaults are the published shapes."""

    NAMES = ("agent", "rag", "one_off", "document", "fan_out", "volatile_tail", "shuffled_tools")

    def __init__(self, conversations, prose, seed=0):
        self._conversations, self._prose, self._random = conversations, prose, random.Random(seed)
        self._policy = conversations[0]["messages"][0]["content"]
        functions = [tool["function"] for tool in conversations[0]["tools"]]
        self._tools = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in functions
        ]

    @classmethod
    def from_folder(cls, data, seed=0):
        prose = "".join(path.read_text(encoding="utf-8") for path in sorted(data.glob("documents/*.txt")))
        return cls(read_lines(data / "conversations/tau-bench-airline.jsonl.gz"), prose, seed)

    def _passage(self, tokens):
        start = self._random.randrange(len(self._prose))
        repeated = self._prose * (2 + 4 * tokens // len(self._prose))
        return f"[{self._random.getrandbits(48):x}] {repeated[start : start + 4 * tokens]}"

    def _question(self):
        return text(self._passage(20))

    def agent(self, conversations=5, interleaved=False, pause_s=5.0):
        runs = [list(self._turns(run)) for run in self._random.sample(self._conversations, conversations)]
        order = zip_longest(*runs) if interleaved else runs
        return paced([body for group in order for body in group if body], pause_s)

    def _turns(self, conversation):
        messages = []
        for message in conversation["messages"][1:]:
            if message["role"] == "assistant":
                yield request(tools=self._tools, system=self._policy) | {"messages": list(messages)}
            messages.append(anthropic_message(message))

    def rag(self, requests=60, tokens=2000, pause_s=5.0):
        passages = (text(self._passage(tokens)) for _ in range(requests))
        return paced([request(each, self._question(), system=self._policy) for each in passages], pause_s)

    def one_off(self, requests=60, tokens=(2000, 4000), pause_s=5.0):
        return paced(
            [request(text(self._passage(self._random.randint(*tokens)))) for _ in range(requests)], pause_s
        )

    def document(self, requests=60, documents=1, tokens=8000, pause_s=5.0):
        texts = [text(self._passage(tokens)) for _ in range(documents)]
        return paced(
            [request(self._random.choice(texts), self._question()) for _ in range(requests)], pause_s
        )

    def fan_out(self, waves=3, width=20, tokens=4000, pause_s=30.0):
        systems = [self._passage(tokens) for _ in range(waves)]
        return [
            Call(wave * pause_s, request(self._question(), system=system))
            for wave, system in enumerate(systems)
            for _ in range(width)
        ]

    def volatile_tail(self, requests=60, pause_s=5.0):
        calls = []
        for index in range(requests):
            clock, question = f"Now: 15:{index // 12:02}:{index * 5 % 60:02}", self._question()
            ideal = request(question, system=[text(f"{self._policy}\n"), text(clock)])
            calls.append(Call(index * pause_s, request(question, system=f"{self._policy}\n{clock}"), ideal))
        return calls

    def shuffled_tools(self, requests=60, pause_s=5.0):
        calls = paced(
            [request(self._question(), tools=self._tools, system=self._policy) for _ in range(requests)]
        )
        shuffled = (self._random.sample(self._tools, len(self._tools)) for _ in calls)
        return [
            Call(index * pause_s, call.body | {"tools": tools}, call.body)
            for index, (call, tools) in enumerate(zip(calls, shuffled, strict=True))
        ]


def mixed(*workloads):
    """Several workloads under one key, each on its own clock."""
    shifted = [
        replace(call, time=call.time + rank / 10) for rank, calls in enumerate(workloads) for call in calls
    ]
    return sorted(shifted, key=lambda call: call.time)


def then(*workloads, pause_s=5.0):
    """Several workloads under one key, one after another."""
    calls, start = [], 0.0
    for each in workloads:
        calls += [replace(call, time=call.time + start) for call in each]
        start = calls[-1].time + pause_s
    return calls


def anthropic_message(message):
    if message["role"] == "tool":
        result = {
            "type": "tool_result",
            "tool_use_id": message["tool_call_id"],
            "content": message["content"],
        }
        return {"role": "user", "content": [result]}
    uses = [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": json.loads(call["function"]["arguments"]),
        }
        for call in message.get("tool_calls") or []
    ]
    return {
        "role": message["role"],
        "content": ([text(message["content"])] if message["content"] else []) + uses,
    }


def as_chat(body):
    """The same request for OpenAI's Chat API."""
    messages = [{"role": "system", "content": body["system"]}] if "system" in body else []
    for message in body["messages"]:
        blocks = message["content"]
        if blocks[0]["type"] == "tool_result":
            messages.append(
                {"role": "tool", "tool_call_id": blocks[0]["tool_use_id"], "content": blocks[0]["content"]}
            )
            continue
        messages.append(
            {"role": message["role"], "content": [b for b in blocks if b["type"] == "text"] or None}
        )
        if uses := [block for block in blocks if block["type"] == "tool_use"]:
            messages[-1]["tool_calls"] = [
                {
                    "id": u["id"],
                    "type": "function",
                    "function": {"name": u["name"], "arguments": json.dumps(u["input"])},
                }
                for u in uses
            ]
    tools = [{"type": "function", "function": _function(tool)} for tool in body.get("tools", [])]
    return {"model": GPT, **({"tools": tools} if tools else {}), "messages": messages}


def as_older_chat(body):
    return as_chat(body) | {"model": "gpt-5.4"}


def as_responses(body):
    """The same request for OpenAI's Responses API."""
    items = []
    for message in as_chat(body)["messages"]:
        role, content = message["role"], message["content"]
        if role == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
            )
        elif content:
            kind = "output_text" if role == "assistant" else "input_text"
            parts = content if isinstance(content, str) else [part | {"type": kind} for part in content]
            items.append({"role": role, "content": parts})
        for call in message.get("tool_calls", []):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    tools = [{"type": "function", **_function(tool)} for tool in body.get("tools", [])]
    return {"model": GPT, **({"tools": tools} if tools else {}), "input": items}


def _function(tool):
    return {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}


def claude_code(data):
    """The main chains of the Claude Code traces, a list of calls each, with their real pauses.

    The traces have hashes of 64-token blocks. Here a message ends wherever some request ends or branches off.
    """
    for trace in read_lines(data / "traces/claude-code-kv.jsonl.gz"):
        chain = [call for call in trace["requests"] if "hash_ids" in call]
        successors = {pair for call in chain for pair in pairwise(call["hash_ids"])}
        branches = Counter(block for block, _ in successors)
        ends = {call["hash_ids"][-1] for call in chain} | {block for block, n in branches.items() if n > 1}
        made = {}
        yield [
            Call(call["t"] + n / 1e3, _traced(trace["id"], call, ends, made)) for n, call in enumerate(chain)
        ]


def _traced(name, call, ends, made):
    messages, run = [], []
    for block in call["hash_ids"]:
        run.append(block)
        if block in ends:
            if (key := tuple(run)) not in made:
                content = "".join(f"{name}:{each} ".ljust(256, "x") for each in run)
                made[key] = {"role": "user", "content": [text(content)]}
            messages.append(made[key])
            run = []
    return request() | {"messages": messages}


def floor(prompts):
    """The cost with foresight: a prefix that is used more than once is written once and then read."""
    uses = Counter(prefix.name for prompt in prompts for prefix in prompt)
    cost, written = 0.0, set()
    for prompt in prompts:
        shared = [prefix for prefix in prompt if uses[prefix.name] > 1 and prefix.tokens >= MINIMUM_TOKENS]
        read = max((prefix.tokens for prefix in shared if prefix.name in written), default=0)
        cached = shared[-1].tokens if shared else 0
        cost += READ_PRICE * read + WRITE_PRICE["5m"] * (cached - read) + prompt.tokens - cached
        written.update(prefix.name for prefix in shared)
    return cost

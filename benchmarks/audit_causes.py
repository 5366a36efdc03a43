"""Plants one known fault in real conversations and prose, in each API format, and asks the audit to name it.

Each `Scene` method is one kind of log. It returns the calls, of which the last is judged, and the cause.
"""

import argparse
import gzip
import json
import os
import random
import tempfile
import uuid
from collections import Counter
from functools import cache
from pathlib import Path

from reprefix.audit.analysis import audit
from tests.audit.exchanges import Traffic, write
from tests.diagnosis.prompts import APIS, Prompt

MARKED = ("anthropic", "bedrock")
NAMES = ("Ada", "Bo Li", "Chidi Okafor", "Dolores", "Émile", "田中", "priya", "O'Neil")
OTHER_MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "bedrock": "us.anthropic.claude-sonnet-4-6",
    "gpt-4o": "gpt-4.1",
    "gpt-5.6": "gpt-6",
    "gemini": "gemini-2.5-pro",
    "deepseek": "deepseek-v4-pro",
    "self-hosted": "acme/qwen",
}
SETTINGS = {
    "anthropic": [{"tool_choice": {"type": "any"}}, {"thinking": {"type": "enabled", "budget_tokens": 2000}}],
    "gpt-4o": [{"response_format": {"type": "json_object"}}, {"parallel_tool_calls": False}],
    "gpt-5.6": [{"reasoning": {"effort": "high"}}, {"text": {"verbosity": "low"}}],
}


@cache
def material(data):
    with gzip.open(data / "conversations" / "tau-bench-airline.jsonl.gz") as lines:
        conversations = [each for each in map(json.loads, lines) if len(each["messages"]) > 24]
    return conversations, [path.read_text(encoding="utf-8") for path in sorted(data.glob("documents/*.txt"))]


def turns_of(messages):
    for message in messages:
        if message.get("tool_calls"):
            yield "call", json.loads(message["tool_calls"][0]["function"]["arguments"])
        else:
            yield message["role"].replace("tool", "result"), message["content"] or "none"


def flipped(value):
    return {key: flipped(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


class Scene:
    def __init__(self, data, api, seed):
        self.api, self.pick = api, random.Random(f"{api} {seed}")
        conversations, books = material(data)
        conversation, self._book = self.pick.choice(conversations), self.pick.choice(books)
        self._places = self.pick.sample(range(0, len(self._book) - 1500, 1500), 16)
        self._turns = tuple(turns_of(conversation["messages"][1:]))
        self.policy = conversation["messages"][0]["content"]
        functions = [tool["function"] for tool in conversation["tools"]]
        tools = tuple({"schema": function["parameters"], **function} for function in functions)
        self.base = Prompt((self.policy,), tools)
        self.count = self.pick.choice((2, 3, 4))

    def text(self, length):
        """A passage that no other in this scene overlaps."""
        start = self._places.pop()
        return self._book[start : start + length]

    def conversation(self, count, first=0):
        ends = [at + 1 for at, (role, _) in enumerate(self._turns) if role in ("user", "result")]
        return [self.base.but(turns=self._turns[:end]) for end in ends[first : first + count]]

    def questions(self, count):
        return [self.base.but(turns=(("user", self.text(150)),)) for _ in range(count)]

    def calls(self, count=None):
        return self.pick.choice((self.conversation, self.questions))(count or self.count)

    def long_talk(self):
        turns = [
            ("assistant" if n % 2 else "user", self.text(self.pick.randint(500, 900))) for n in range(13)
        ]
        return self.base.but(turns=tuple(turns[:-2])), self.base.but(turns=tuple(turns))

    def inserted(self, prompts, texts):
        """Each text at one place in the first half of the policy."""
        lines = self.policy.split("\n")
        at, own_block = self.pick.choice((0, 0, 1, 2, 9, 20)), self.pick.random() < 0.2
        systems = [
            (text, self.policy) if own_block else ("\n".join([*lines[:at], text, *lines[at:]]),)
            for text in texts
        ]
        return [prompt.but(system=system) for prompt, system in zip(prompts, systems, strict=False)]

    def last_changed(self, **changes):
        *earlier, last = self.calls()
        return [*earlier, last.but(**changes)]

    def healthy(self):
        return self.calls(self.pick.randint(2, 8)), None

    def healthy_retrieval(self):
        asks = [(("user", (self.text(1400), self.text(1400), self.text(100))),) for _ in range(4)]
        return [self.base.but(turns=turns) for turns in asks], None

    def healthy_overlapping_excerpts(self):
        starts = self.pick.sample(range(0, 15_000, 1500), 4)
        return [self.base.but(turns=(("user", self._book[at : at + 9000]),)) for at in starts], None

    def healthy_clock_last(self):
        prompts = self.questions(self.count)
        return [p.but(turns=(("user", f"{p.turns[0][1]} Now: 9:4{n}"),)) for n, p in enumerate(prompts)], None

    def healthy_two_applications(self):
        other = Prompt((self._book[:12_000],), self.base.tools[: self.pick.choice((0, 3))])
        return [*self.calls(), other.asking(1)], None

    def clock(self):
        form = self.pick.choice(
            ("Now: 2027-03-01T09:00:{}Z", "It is 9:{} AM.", "epoch=17960000{}", "Today is {} March 2027.")
        )
        return self.inserted(self.calls(), [form.format(10 + 3 * n) for n in range(4)]), "volatile_text"

    def identifier(self):
        length = self.pick.choice((6, 8, 36))
        ids = [str(uuid.UUID(int=self.pick.getrandbits(128)))[:length] for _ in range(4)]
        form = self.pick.choice(("Request id: {}", "<session>{}</session>", "trace={}"))
        return self.inserted(self.calls(), map(form.format, ids)), "volatile_text"

    def counter(self):
        form = self.pick.choice(("Step {} of 50.", "Unread messages: {}", "Tokens left: {}500"))
        return self.inserted(self.calls(3), map(form.format, (7, 8, 9))), "volatile_text"

    def name(self):
        form = self.pick.choice(("You are helping {}.", "User: {}", "The customer, {}, is a gold member."))
        names = map(form.format, self.pick.sample(NAMES, 4))
        return self.inserted(self.questions(self.count), names), "volatile_text"

    def passages_first(self):
        passages = [f"Context:\n{self.text(self.pick.randint(300, 1400))}" for _ in range(4)]
        return self.inserted(self.questions(3), passages), "volatile_text"

    def passages_around(self):
        """One message holds passages, then the instructions, then the question."""
        texts = [f"{self.text(900)}\n{self.policy}\n{self.text(150)}" for _ in range(3)]
        return [self.base.but(system=(), turns=(("user", text),)) for text in texts], "volatile_text"

    def whitespace(self):
        old, new, times = self.pick.choice(
            (("\n", "\r\n", -1), ("\n\n", "\n", -1), (" ", "  ", 1), ("\n", " \n", 1), ("# ", "#\t", 1))
        )
        return self.last_changed(system=(self.policy.replace(old, new, times),)), "whitespace"

    def schema_keys(self):
        tools, at = list(self.base.tools), self.pick.randrange(len(self.base.tools))
        tools[at] = tools[at] | {"schema": flipped(tools[at]["schema"])}
        return self.last_changed(tools=tuple(tools)), "key_order"

    def argument_keys(self):
        first, second = self.long_talk()
        arguments, at = {"origin": "JFK", "to": "SEA", "day": 20}, self.pick.choice((1, 3, 5))
        return [
            prompt.but(turns=(*prompt.turns[:at], ("call", given), ("result", "ok"), *prompt.turns[at:]))
            for prompt, given in ((first, arguments), (second, flipped(arguments)))
        ], "key_order"

    def tool_order(self):
        tools, (one, other) = list(self.base.tools), self.pick.sample(range(len(self.base.tools)), 2)
        tools[one], tools[other] = tools[other], tools[one]
        return self.last_changed(
            tools=self.pick.choice((tuple(tools), self.base.tools[::-1]))
        ), "tools_reordered"

    def tool_set(self):
        tools, at = self.base.tools, self.pick.randrange(len(self.base.tools))
        edited = tools[at] | {"description": tools[at]["description"] + " Ask first."}
        middle = self.pick.choice(((), (edited,), (tools[at] | {"name": "extra"}, tools[at])))
        kept = self.pick.choice([(*tools[:at], *middle, *tools[at + 1 :])] * 4 + [tools[:4], tools[7:]])
        return self.last_changed(tools=kept), "tools_changed"

    def memories(self):
        length, form = self.pick.choice((80, 200, 500, 1200)), self.pick.choice(("{1}", "- {1}", "[{0}] {1}"))
        passages = [" ".join(self.text(length).split()) for _ in range(self.pick.randint(2, 5))]
        orders = (passages, self.pick.choice((passages[::-1], passages[1:] + passages[:1])))
        texts = ["\n".join(form.format(*pair) for pair in enumerate(order)) for order in orders]
        return self.inserted(self.calls(2), texts), "content_reordered"

    def new_policy(self):
        at = self.pick.randint(200, 3000)
        head, rest = self.policy[:at], self.policy[at:]
        text = self.pick.choice(
            (
                head + self.text(1400) + self.text(1400),
                head + " Never refund a basic economy fare. " + rest,
                head + rest[600:],
                self.policy.replace("24 hours", "48 hours"),
                self.policy.replace("airline agent", "senior travel agent"),
                self.policy.replace("The current time is", "Be brief and polite. The current time is"),
            )
        )
        *earlier, last = self.calls(3)
        return [*earlier, last.but(system=(text,))], "content_changed"

    def window(self):
        first, second = self.long_talk()
        keep, drop = self.pick.choice((0, 0, 2)), self.pick.choice((2, 4))
        return [
            first,
            second.but(turns=second.turns[:keep] + second.turns[keep + drop :]),
        ], "history_rewritten"

    def summary(self):
        first, second = self.long_talk()
        opening = ("user", "Summary so far: " + self.text(300))
        return [
            first,
            second.but(turns=(opening, *second.turns[self.pick.choice((5, 7)) :])),
        ], "history_rewritten"

    def old_result(self):
        first, second = self.conversation(2, first=10)
        at = next((at for at, (role, _) in enumerate(first.turns[:10]) if role == "result"), 1)
        role, text = first.turns[at]
        cut = self.pick.choice(("[cleared]", text[: len(text) // 3] + "…"))
        return [first, second.but(turns=(*second.turns[:at], (role, cut), *second.turns[at + 1 :]))], (
            "history_rewritten"
        )

    def setting(self):
        first, second = self.long_talk()
        return [first, second.but(settings=self.pick.choice(SETTINGS[self.api]))], "setting_changed"

    def model(self):
        return self.last_changed(model=OTHER_MODELS[self.api]), "model_changed"

    def pause(self):
        return self.calls(), "expired"

    def fan_out(self):
        return self.questions(self.count), "concurrent_write"

    def other_host(self):
        return self.calls(), "routed_elsewhere"

    def no_reason(self):
        return self.calls(2), "unexplained"

    def unmarked(self):
        return [prompt.but(marked=()) for prompt in self.calls()], "no_breakpoint"

    def marked_question(self):
        return [prompt.but(marked=("last",)) for prompt in self.questions(3)], "breakpoint_misplaced"

    def wide_turn(self):
        first = self.long_talk()[0].but(marked=self.pick.choice((("last",), ("system", "last"))))
        blocks = [f"Part {n}: {self._book[n * 70 :][:60]}" for n in range(self.pick.randint(21, 40))]
        return [first, first.then(("assistant", "Go on."), ("user", blocks))], "lookback_exceeded"

    def short(self):
        system = (self.text(1400) + self.text(self.pick.randint(0, 1400)),)
        return [prompt.but(system=system, tools=()) for prompt in self.questions(3)], "below_minimum"


_HELPERS = ("text", "conversation", "questions", "calls", "long_talk", "inserted", "last_changed")
KINDS = [name for name in vars(Scene) if not name.startswith("_") and name not in _HELPERS]
ONLY = {
    "setting": tuple(SETTINGS),
    "pause": tuple(set(APIS) - {"self-hosted"}),
    "unmarked": MARKED,
    "marked_question": (*MARKED, "gpt-5.6"),
    "wide_turn": MARKED,
    "short": (*MARKED, "gpt-4o", "gpt-5.6", "gemini"),
}


def verdict(data, kind, api, seed, folder):
    """The planted cause, and the audit's. Every third log has no usage."""
    scene = Scene(data, api, seed)
    prompts, cause = getattr(scene, kind)()
    traffic = Traffic()
    for number, prompt in enumerate(prompts):
        last = number == len(prompts) - 1
        at = 0.05 * number if kind == "fan_out" else 20 * number
        at += scene.pick.choice((7300, 9000, 90_000)) if kind == "pause" and last else 0
        if last and kind in ("other_host", "no_reason"):
            traffic.forget()
        traffic.send(prompt, at, api, ttft_s=None)
    records = traffic.records
    if kind == "other_host":
        records[-1]["url"] = records[-1]["url"].replace("://", "://west.")
    if seed % 3 == 0 and kind != "no_reason":
        records = [record | {"response": None} for record in records]
    return cause, audit([write(folder / "log.jsonl", records)]).requests[-1].cause


def mistakes(data, kind, seeds):
    """How many logs were tried, and those that the audit got wrong."""
    trials = [(api, seed) for api in ONLY.get(kind, APIS) for seed in seeds]
    with tempfile.TemporaryDirectory() as folder:
        verdicts = {trial: verdict(data, kind, *trial, Path(folder)) for trial in trials}
    return len(trials), {trial: named for trial, (planted, named) in verdicts.items() if planted != named}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--data", type=Path, default=os.environ.get("REPREFIX_TEST_DATA"))
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--seeds", type=int, default=12, help="for each kind and format")
    options = parser.parse_args()
    all_tried = all_wrong = 0
    for kind in options.kinds:
        tried, wrong = mistakes(
            options.data / "data", kind, range(options.seed, options.seed + options.seeds)
        )
        all_tried, all_wrong = all_tried + tried, all_wrong + len(wrong)
        shown = f": {dict(Counter(wrong.values()))} in {list(wrong)[:6]}" if wrong else ""
        print(f"{kind}: {tried - len(wrong)} of {tried}{shown}", flush=True)
    print(f"All: {all_tried - all_wrong} of {all_tried}")


if __name__ == "__main__":
    main()

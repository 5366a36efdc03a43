"""Shapes of traffic beyond the seven published ones, which the policy must survive as well."""

from itertools import zip_longest

from benchmarks.traffic import Call, Workloads, mixed, paced, read_lines, request, text, then

DAY_S = 86_400


def _said(role, *blocks):
    return {"role": role, "content": list(blocks)}


class Shapes(Workloads):
    def chats(self, count=12, turns=(6, 6), tokens=300, system=True, interleaved=False, **quirks):
        fields = {"system": self._policy} if system else {}
        runs = [list(self._chat(self._random.randint(*turns), tokens, **quirks)) for _ in range(count)]
        order = zip_longest(*runs) if interleaved else runs
        return paced([request(**fields) | {"messages": each} for group in order for each in group if each])

    def _chat(self, turns, tokens, before=0, after=0, window=1000, blocks=1):
        """`before` and `after` are tokens around the latest question that the history does not keep."""
        history = []
        for _ in range(turns):
            asked = [text(self._passage(tokens // blocks)) for _ in range(blocks)]
            ahead, behind = ([text(self._passage(size))] if size else [] for size in (before, after))
            yield [*history[-2 * window :], _said("user", *ahead, *asked, *behind)]
            history += [_said("user", *asked), _said("assistant", text(self._passage(tokens)))]

    def documents(self, uses, tokens=4000, pages=1, tail=1, shuffled=False, **fields):
        """A document of so many blocks for each count in `uses`, and `tail` blocks of question."""
        bodies = []
        for count in uses:
            document = [text(self._passage(tokens // pages)) for _ in range(pages)]
            tails = ([self._question() for _ in range(tail)] for _ in range(count))
            bodies += [request(*document, *each, **fields) for each in tails]
        return paced(self._random.sample(bodies, len(bodies)) if shuffled else bodies)

    def few_shot(self, requests=60, tokens=100):
        shots = [_said(role, text(self._passage(150))) for role in ("user", "assistant") * 12]
        asked = ([_said("user", text(self._passage(tokens)))] for _ in range(requests))
        return paced([request() | {"messages": shots + each} for each in asked])

    def unrelated(self, requests=60, tokens=(1500, 6000)):
        """Nothing shared, and each request's bulk in another place."""

        def body(bulk):
            layouts = (
                request(text(bulk)),
                request(self._question(), system=bulk),
                request(text(bulk), self._question()),
                request(self._question(), text(bulk), system="Be brief."),
                request() | {"messages": [_said(r, text(bulk[i::3])) for i, r in enumerate(roles)]},
            )
            return self._random.choice(layouts)

        roles = ("user", "assistant", "user")
        return paced([body(self._passage(self._random.randint(*tokens))) for _ in range(requests)])

    def ragpulse(self, data, requests=600):
        """A production RAG trace, a block for each part of the prompt."""
        calls = []
        for rank, line in enumerate(read_lines(data / "traces/ragpulse.jsonl.gz")[:requests]):
            system, *rest = (
                [_block(id, size) for id, size in zip(ids, line["token_lengths"][part], strict=True)]
                for part, ids in line["hash_ids"].items()
            )
            body = request(*(block for part in rest for block in part), system=system)
            calls.append(Call(line["timestamp"] + rank / 1e3, body))
        return calls

    def mooncake(self, data, one_in=24):
        """A sample of the conversations in a production chat trace, a block for each 512 tokens."""
        lines = read_lines(data / "traces/mooncake-conversation.jsonl.gz")
        return [
            Call(line["timestamp"] / 1e3 + rank / 1e6, request(*(_block(id, 512) for id in line["hash_ids"])))
            for rank, line in enumerate(lines)
            if line["hash_ids"][:2][-1] % one_in == 0
        ]

    def cases(self, data):
        policy = {"system": self._policy}
        return {
            "25 agents in lockstep": self.agent(25, interleaved=True, pause_s=1),
            "chats with no system prompt": self.chats(system=False),
            "30 such chats in lockstep": self.chats(30, system=False, interleaved=True),
            "chats of 1 to 3 turns": self.chats(30, (1, 3), 1000),
            "chats with a reminder that is dropped": self.chats(6, (10, 10), after=60),
            "chats with passages that are dropped": self.chats(6, (10, 10), before=2000),
            "chats with a sliding window": self.chats(3, (20, 20), window=4),
            "turns of 30 blocks": self.chats(6, (10, 10), 1500, blocks=30),
            "few-shot examples": self.few_shot(),
            "few-shot examples, long inputs": self.few_shot(tokens=3000),
            "rag, 6,000-token passages": self.rag(tokens=6000),
            "rag, 300-token passages": self.rag(tokens=300),
            "one-off, 1,100 to 30,000 tokens": self.one_off(tokens=(1100, 30_000)),
            "one-off, five layouts": self.unrelated(),
            "8 documents, shuffled": self.document(documents=8, tokens=3000, pause_s=2),
            "20 documents of 3 uses": self.documents([3] * 20),
            "20 documents of 3 uses, shuffled": self.documents([3] * 20, shuffled=True),
            "documents of 30, 15, 10 ... 1 uses": self.documents(
                [30 // rank for rank in range(1, 31)], shuffled=True, **policy
            ),
            "documents of 30 pages, 3 blocks after": self.documents([10] * 6, 9000, pages=30, tail=3),
            "one document of 30 pages, 3 blocks after": self.documents([60], 9000, pages=30, tail=3),
            "a document every 10 minutes": self.document(30, pause_s=600),
            "a document every day": self.document(pause_s=DAY_S),
            "12 waves of 5": self.fan_out(12, 5),
            "one-off, then documents": then(self.one_off(), self.documents([10] * 6)),
            "one-off, then fan-out": then(self.one_off(), self.fan_out()),
            "rag, then agents": then(self.rag(), self.agent()),
            "agents, then one-off": then(self.agent(), self.one_off()),
            "all five in turn": then(*(getattr(self, name)() for name in self.NAMES[:5])),
            "all five mixed": mixed(*(getattr(self, name)() for name in self.NAMES[:5])),
            "RAGPulse": self.ragpulse(data),
            "Mooncake": self.mooncake(data),
        }


def _block(id, tokens):
    return text(f"{id} ".ljust(4 * tokens, "x"))

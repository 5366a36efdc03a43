"""Large logs for the audit's benchmark, made from the airline conversations and prose."""

import json
import random
from datetime import UTC, datetime
from itertools import count, cycle

from benchmarks.traffic import anthropic_message, read_lines

MARKER = {"cache_control": {"type": "ephemeral"}}
URLS = {
    "claude-sonnet-4-5": "https://api.anthropic.com/v1/messages",
    "gpt-4o": "https://api.openai.com/v1/chat/completions",
}
START = 1_796_000_000


def exchange(time, body, read):
    """Usage is four characters a token, with the share `read` of it read."""
    total = len(json.dumps(body)) // 4
    read = int(total * read)
    usage = {
        "prompt_tokens": total,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": read},
    }
    if body["model"].startswith("claude"):
        usage = {
            "input_tokens": 0,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": total - read,
            "output_tokens": 50,
        }
    stamp = datetime.fromtimestamp(time, UTC).isoformat()
    return {
        "time": stamp,
        "url": URLS[body["model"]],
        "request": body,
        "status": 200,
        "response": {"usage": usage},
    }


def anthropic_body(chat):
    functions = [tool["function"] for tool in chat["tools"]]
    *turns, last = map(anthropic_message, chat["messages"][1:])
    last["content"][-1] |= MARKER
    return {
        "model": "claude-sonnet-4-5",
        "tools": [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ],
        "system": [{"type": "text", "text": chat["messages"][0]["content"], **MARKER}],
        "messages": [*turns, last],
    }


class Logs:
    """Each shape is an endless stream of exchanges, in order of completion and not of start."""

    SHAPES = (
        *("conversations", "conversations_openai", "coding_agent", "transcripts"),
        *("some_miss", "every_request_misses", "retrieval", "small_requests"),
    )

    def __init__(self, data):
        self._data = data
        self._conversations = read_lines(data / "conversations" / "tau-bench-airline.jsonl.gz")
        self._prose = (data / "documents" / "civil-disobedience.txt").read_text(encoding="utf-8")
        self._random = random.Random(0)

    def chats(self):
        """Each call of each conversation, eight conversations at a time, with no two the same."""
        numbers = count()
        live = [iter(())] * 8
        for step in count():
            while (chat := next(live[step % 8], None)) is None:
                live[step % 8] = self._calls(next(numbers))
            yield START + 2 * step + self._random.uniform(-3, 3), chat

    def conversations(self):
        return (exchange(time, anthropic_body(chat), 0.95) for time, chat in self.chats())

    def conversations_openai(self):
        return (exchange(time, chat, 0.95) for time, chat in self.chats())

    def coding_agent(self):
        """Claude Code's real requests and streams, as new sessions of ten minutes."""
        files = sorted((self._data / "logs" / "requests").glob("claude-code-*"))
        for session, records in enumerate(cycle(list(map(read_lines, files)))):
            for step, record in enumerate(records):
                first, *rest = record["request"]["messages"]
                content = first["content"]
                blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
                opening = first | {"content": [{"type": "text", "text": f"Task {session}"}, *blocks]}
                body = record["request"] | {"messages": [opening, *rest]}
                yield record | {"time": START + 600 * session + 5 * step, "request": body}

    def transcripts(self):
        """Claude Code's real transcripts, each time under new ids."""
        files = sorted((self._data / "logs" / "claude-code-transcripts").glob("*.jsonl"))
        for copy, text in enumerate(cycle([file.read_text(encoding="utf-8") for file in files])):
            renamed = text.replace('"msg_', f'"msg_{copy}').replace('"sessionId":"', f'"sessionId":"{copy}')
            yield from map(json.loads, filter(None, renamed.split("\n")))

    def some_miss(self, share=0.1):
        """A clock opens the system prompt of some requests."""
        for time, chat in self.chats():
            body, misses = anthropic_body(chat), self._random.random() < share
            body["system"][0]["text"] = f"Now: {time:.3f}\n" * misses + body["system"][0]["text"]
            yield exchange(time, body, 0 if misses else 0.95)

    def every_request_misses(self):
        return self.some_miss(1)

    def retrieval(self):
        return self._questions(6000, 8000)

    def small_requests(self):
        return self._questions(400, 400)

    def write(self, shape, paths, size):
        """About `size` bytes to each path in turn."""
        records = getattr(self, shape)()
        for path in paths:
            with path.open("w", encoding="utf-8") as file:
                left = size
                while left > 0:
                    left -= file.write(json.dumps(next(records)) + "\n")

    def _calls(self, number):
        conversation = self._conversations[number % len(self._conversations)]
        system, first, *rest = conversation["messages"]
        messages = [system, first | {"content": f"{first['content']} (Case {number})"}, *rest]
        for end, message in enumerate(messages):
            if message["role"] == "assistant":
                yield {"model": "gpt-4o", "tools": conversation["tools"], "messages": messages[:end]}

    def _questions(self, system_length, own_length):
        words = self._prose.split()
        for step in count():
            own = " ".join(self._random.choices(words, k=own_length // 6))
            system = [{"type": "text", "text": self._prose[:system_length], **MARKER}]
            body = {
                "model": "claude-sonnet-4-5",
                "system": system,
                "messages": [{"role": "user", "content": own}],
            }
            yield exchange(
                START + step + self._random.uniform(-3, 3), body, system_length / (system_length + own_length)
            )

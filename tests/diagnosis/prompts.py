"""Synthetic prompts, rendered in each API format."""

import json
import random
from dataclasses import dataclass, field, replace

from reprefix import formats

VOCABULARY = (
    "account agent answer baggage booking cabin cancel change check claim customer delay detail fare flight "
    "gate insurance member number offer order passenger payment policy price refund request route rule seat "
    "should must never always before after within unless the a of to for with and or when each any"
)
WORDS = VOCABULARY.split()
MARKER = {"cache_control": {"type": "ephemeral"}}


def prose(seed, characters):
    """Lines of sentences, which no two seeds share."""
    pick, text = random.Random(str(seed)), ""
    while len(text) < characters:
        text += " ".join(pick.choices(WORDS, k=pick.randint(8, 16))).capitalize() + pick.choice([". ", ".\n"])
    return text.strip()


def tool(name):
    fields = {"reason": {"type": "string"}, "id": {"type": "string"}}
    return {"name": name, "description": prose(name, 400), "schema": {"type": "object", "properties": fields}}


@dataclass(frozen=True)
class Prompt:
    """A turn is (role, text or texts), ("call", arguments) or ("result", text)."""

    system: tuple = (prose("policy", 12_000),)
    tools: tuple = tuple(map(tool, ("book", "cancel", "find", "pay")))
    turns: tuple = (("user", prose("question", 200)),)
    settings: dict = field(default_factory=dict)
    marked: tuple = ("system", "last")
    model: str = ""

    def but(self, **changes):
        return replace(self, **changes)

    def then(self, *turns):
        return self.but(turns=(*self.turns, *turns))

    def next_turn(self, characters=300):
        seed = (self.turns[-1], len(self.turns))
        return self.then(("assistant", prose(seed, characters)), ("user", prose((seed, 1), characters)))

    def asking(self, seed):
        return self.but(turns=(("user", prose(seed, 200)),))


def _texts(content):
    return [content] if isinstance(content, str) else list(content)


def anthropic(prompt):
    def blocks(index, role, content):
        if role == "call":
            return "assistant", [{"type": "tool_use", "id": f"c{index}", "name": "find", "input": content}]
        if role == "result":
            return "user", [{"type": "tool_result", "tool_use_id": f"c{index - 1}", "content": content}]
        return role, [{"type": "text", "text": text} for text in _texts(content)]

    turns = [blocks(index, *turn) for index, turn in enumerate(prompt.turns)]
    system = [{"type": "text", "text": text} for text in prompt.system]
    for place, marked in (("system", system), ("last", turns[-1][1])):
        if place in prompt.marked and marked:
            marked[-1] |= MARKER
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["schema"]}
        for t in prompt.tools
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"max_tokens": 9, "tools": tools, "system": system, "messages": messages}


def converse(prompt):
    def blocks(index, role, content):
        if role == "call":
            return "assistant", [{"toolUse": {"toolUseId": f"c{index}", "name": "find", "input": content}}]
        if role == "result":
            return "user", [{"toolResult": {"toolUseId": f"c{index - 1}", "content": [{"text": content}]}}]
        return role, [{"text": text} for text in _texts(content)]

    turns = [blocks(index, *turn) for index, turn in enumerate(prompt.turns)]
    system = [{"text": text} for text in prompt.system]
    for place, marked in (("system", system), ("last", turns[-1][1])):
        if place in prompt.marked and marked:
            marked.append({"cachePoint": {"type": "default"}})
    tools = [
        {
            "toolSpec": {
                "name": t["name"],
                "description": t["description"],
                "inputSchema": {"json": t["schema"]},
            }
        }
        for t in prompt.tools
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"toolConfig": {"tools": tools}, "system": system, "messages": messages}


def _function(tool):
    return {"name": tool["name"], "description": tool["description"], "parameters": tool["schema"]}


def chat(prompt):
    def message(index, role, content):
        if role == "call":
            call = {"name": "find", "arguments": json.dumps(content)}
            return {
                "role": "assistant",
                "tool_calls": [{"id": f"c{index}", "type": "function", "function": call}],
            }
        if role == "result":
            return {"role": "tool", "tool_call_id": f"c{index - 1}", "content": content}
        return {"role": role, "content": content if isinstance(content, str) else "\n\n".join(content)}

    messages = [{"role": "system", "content": text} for text in prompt.system]
    messages += [message(index, *turn) for index, turn in enumerate(prompt.turns)]
    return {
        "tools": [{"type": "function", "function": _function(t)} for t in prompt.tools],
        "messages": messages,
    }


def responses(prompt):
    def item(index, role, content):
        if role == "call":
            return {
                "type": "function_call",
                "call_id": f"c{index}",
                "name": "find",
                "arguments": json.dumps(content),
            }
        if role == "result":
            return {"type": "function_call_output", "call_id": f"c{index - 1}", "output": content}
        kind = "output_text" if role == "assistant" else "input_text"
        return {"role": role, "content": [{"type": kind, "text": text} for text in _texts(content)]}

    items = [item(0, "developer", prompt.system)] if prompt.system else []
    if items and "system" in prompt.marked:
        items[0]["content"][-1]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    items += [item(index, *turn) for index, turn in enumerate(prompt.turns)]
    return {"tools": [{"type": "function", **_function(t)} for t in prompt.tools], "input": items}


def gemini(prompt):
    def content(role, content):
        if role == "call":
            return {"role": "model", "parts": [{"functionCall": {"name": "find", "args": content}}]}
        if role == "result":
            return {
                "role": "user",
                "parts": [{"functionResponse": {"name": "find", "response": {"text": content}}}],
            }
        return {
            "role": role.replace("assistant", "model"),
            "parts": [{"text": text} for text in _texts(content)],
        }

    return {
        "tools": [{"functionDeclarations": list(map(_function, prompt.tools))}],
        "systemInstruction": {"parts": [{"text": text} for text in prompt.system]},
        "contents": [content(*turn) for turn in prompt.turns],
    }


APIS = {
    "anthropic": (anthropic, "claude-sonnet-4-5", "https://api.anthropic.com/v1/messages"),
    "bedrock": (
        converse,
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "https://bedrock-runtime.us-east-1.amazonaws.com/model/{}/converse",
    ),
    "gpt-4o": (chat, "gpt-4o", "https://api.openai.com/v1/chat/completions"),
    "gpt-5.6": (responses, "gpt-5.6", "https://api.openai.com/v1/responses"),
    "gemini": (
        gemini,
        "gemini-2.5-flash",
        "https://generativelanguage.googleapis.com/v1beta/models/{}:generateContent",
    ),
    "deepseek": (chat, "deepseek-v4-flash", "https://api.deepseek.com/chat/completions"),
    "self-hosted": (chat, "acme/llama", "http://localhost:8000/v1/chat/completions"),
}


def wire(api, prompt):
    """The URL and the body."""
    render, model, url = APIS[api]
    model = prompt.model or model
    return url.format(model), ({} if "{}" in url else {"model": model}) | render(prompt) | prompt.settings


def request(api, prompt):
    url, body = wire(api, prompt)
    return formats.detect(url).parse(body, url)

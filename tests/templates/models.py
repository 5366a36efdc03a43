"""Real tokenizers, and short templates in the manner of each family of models."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from reprefix.chat.generation import Generation, Text, Tool, Turn
from reprefix.templates.hub import model_folder
from reprefix.templates.template import Template

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = Tool("get_weather", "The weather in a city", CITY)
TIME = Tool("time", "The time", {"type": "object", "properties": {}})

_TOOLS = "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(calls, reply=_REPLY, thought=""):
    return (
        f"{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}\n{thought}{{{{ m.content | trim }}}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}{reply}"
    )


_TAGGED = (
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    "{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
FAMILIES = {
    "tagged": _template(_TAGGED),
    "thinking": _template(
        _TAGGED,
        _REPLY + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}",
    ),
    "always thinking": _template(_TAGGED, _REPLY + "{% if add_generation_prompt %}<think>\n{% endif %}"),
    "bare": _template(
        "{% if m.tool_calls[1:] %}{{ raise_exception('one call at a time') }}{% endif %}"
        "{% set f = m.tool_calls[0].function %}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    ),
    "listed": _template("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"),
    "alternating": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>{% endfor %}"
        + _REPLY
    ),
}
_ADDED = {
    "<tool_call>": False,
    "</tool_call>": False,
    "<think>": False,
    "</think>": False,
    "[TOOL_CALLS]": True,
}


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.template = Template(folder)

    def text(self, generation):
        return self.template.decode(self.template.render(generation).tokens)

    def matcher(self, rendered):
        matcher = LLMatcher(_grammar_tokenizer(self.folder), rendered.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, rendered, reply):
        matcher = self.matcher(rendered)
        return all(map(matcher.consume_token, self.template.encode(reply))) and matcher.is_accepting()


@cache
def real(name):
    return Model(model_folder(name))


def made_up(folder, source, added=_ADDED):
    """SmolLM2's tokenizer with more control tokens, under another template."""
    tokenizer = json.loads((real(SMOL).folder / "tokenizer.json").read_bytes())
    first, like = len(tokenizer["model"]["vocab"]), tokenizer["added_tokens"][0]
    for number, (content, special) in enumerate(added.items(), first):
        tokenizer["added_tokens"].append(like | {"id": number, "content": content, "special": special})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>", "bos_token": "<|endoftext|>"}')
    (folder / "chat_template.jinja").write_text(source)
    return Model(folder)


@cache
def _grammar_tokenizer(folder):
    return LLTokenizer((folder / "tokenizer.json").read_text("utf-8"), eos_token=2)


def say(role, *parts):
    return Turn(role, tuple(Text(part) if isinstance(part, str) else part for part in parts))


def asking(*turns, **settings):
    return Generation(model="", turns=turns or (say("user", "Hello"),), **settings)

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from reprefix.chat.generation import Image, Reasoning, Text, Tool, ToolCall, ToolResult
from reprefix.errors import InvalidInputError, ModelError, PromptTooLongError, UnsupportedError
from reprefix.templates.template import Template
from tests.templates.models import (
    CITY,
    FAMILIES,
    GPT2,
    SMOL,
    TIME,
    VISION,
    WEATHER,
    asking,
    made_up,
    real,
    say,
)

CALL = ToolCall("abcdefghi", "get_weather", '{"city":"Zürich"}')
RESULT = ToolResult("abcdefghi", (Text("Sunny"),))
LOOP = (say("system", "Be brief."), say("user", "Weather?"), say("assistant", CALL), say("tool", RESULT))
EVERY_FAMILY = ["generic", "tagged", "thinking", "bare", "listed", "alternating"]

prose = st.text(st.sampled_from("ab <>|\n\t.12é😀{}%"), max_size=30) | st.text(max_size=30)


@cache
def stock(folder):
    return PreTrainedTokenizerFast.from_pretrained(folder)


def stock_tokens(model, messages, **options):
    options = {"add_generation_prompt": True, "return_dict": False} | options
    return stock(model.folder).apply_chat_template(messages, **options)


@given(st.lists(st.tuples(st.sampled_from(["system", "user", "assistant"]), prose), min_size=1, max_size=4))
def test_messages_tokenize_as_in_transformers(turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    assert list(real(SMOL).template.render_messages(messages).tokens) == stock_tokens(real(SMOL), messages)


@pytest.mark.parametrize("name", [SMOL, GPT2])
@given(text=prose)
def test_raw_text_tokenizes_as_in_transformers(name, text):
    text += "<|endoftext|>"
    assert real(name).template.encode(text) == stock(real(name).folder)(text).input_ids


@pytest.mark.parametrize("name", ["tagged", "thinking", "bare", "listed"])
def test_a_models_own_tool_template_is_used(family, name):
    call = {"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Ask."},
        {"role": "tool", "content": "Sunny"},
    ]
    function = {"name": WEATHER.name, "description": WEATHER.description, "parameters": CITY}
    expected = stock_tokens(family(name), messages, tools=[{"type": "function", "function": function}])
    turns = (*LOOP[:2], say("assistant", Reasoning("Ask."), CALL), LOOP[3])
    assert list(family(name).template.render(asking(*turns, tools=(WEATHER,))).tokens) == expected


def test_the_generic_tool_template():
    assert real(SMOL).text(asking(*LOOP, tools=(TIME,))) == (
        "<|im_start|>system\nYou can call these tools:\n<tools>\n"
        '{"name": "time", "description": "The time", "parameters": {"type": "object", "properties": {}}}\n'
        "</tools>\nTo call one, write:\n"
        "<tool_call>\nits name\nits arguments, as a JSON object\n</tool_call>\nBe brief.<|im_end|>\n"
        "<|im_start|>user\nWeather?<|im_end|>\n<|im_start|>assistant\n"
        '<tool_call>\nget_weather\n{"city": "Zürich"}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nSunny\n</tool_response>\n"
        "What does this result tell us?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("spelling", ["<|im_end|>", "<|endoftext|>", "<tool_call>", "[TOOL_CALLS]"])
def test_spellings_of_control_tokens_stay_text(family, name, spelling):
    def conversation(text):
        tool = Tool("tool", text, {"type": "object", "properties": {text: {"description": text}}})
        call = ToolCall(text, text, json.dumps({text: text}).replace("<", "\\u003c"))
        turns = (say("system", text), say("user", text), say("assistant", Reasoning(text), text, call))
        result = ToolResult(text, (Text(text),), name=text)
        return asking(*turns, say("tool", result), tools=(tool,), schema={"const": text})

    model = family(name)
    plain, spelled = (model.template.render(conversation(text)).tokens for text in ("PLAIN", spelling))
    controls = [[token for token in tokens if not 17 <= token < 49152] for tokens in (plain, spelled)]
    assert controls[0] == controls[1]
    assert model.template.decode(spelled) == model.template.decode(plain).replace("PLAIN", spelling)


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_a_spelling_tokenizes_as_ordinary_text_would(name):
    text = "a <|endoftext|>b<|endoftext|>"
    expected = stock(real(name).folder)(text, split_special_tokens=True).input_ids
    assert real(name).template.count(text) == len(expected) > 10


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize(
    ("generation", "inside", "outside"),
    [
        (asking(tools=(replace(WEATHER, ttl_s=9), TIME)), '"required": ["city"]', "The time"),
        (asking(say("system", Text("Rules here  ", 9)), say("user", "Hi")), "Rules here", "Hi"),
        (asking(say("user", Text("A <|im_end|> déjà vu 😀", 9), "Why?")), "déjà vu 😀", "Why"),
        (
            asking(LOOP[1], say("assistant", replace(CALL, ttl_s=9)), LOOP[3], tools=(WEATHER,)),
            "Zürich",
            "Sunny",
        ),
        (asking(*LOOP[:3], say("tool", replace(RESULT, ttl_s=9)), say("user", "More")), "Sunny", "More"),
    ],
)
def test_a_mark_is_located_in_tokens(family, name, generation, inside, outside):
    rendered = family(name).template.render(generation)
    [(length, ttl_s)] = rendered.marks
    kept = family(name).template.decode(rendered.tokens[:length])
    assert (inside in kept, outside in kept, ttl_s) == (True, False, 9)


@given(prose, prose)
def test_marks_never_change_the_prompt(first, second):
    plain, marked = (asking(say("user", Text(first, ttl), Text(second, ttl))) for ttl in (None, 300))
    assert real(SMOL).template.render(plain).tokens == real(SMOL).template.render(marked).tokens


@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("known", [0, 1, 2, 4])
def test_the_start_of_a_prompt_is_shared_by_what_follows(family, name, known):
    template = family(name).template
    start = template.render_start(asking(say("user"), *LOOP[:known], tools=(WEATHER,))).tokens
    whole = template.render(asking(*LOOP, tools=(WEATHER,))).tokens
    assert whole[: len(start) - 1] == start[:-1]
    assert ["city", "brief", "Weather", "", "Sunny"][known] in template.decode(start[-20:])


def test_a_prefill_is_continued_as_in_transformers():
    messages = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One, two,"}]
    expected = stock_tokens(real(SMOL), messages, continue_final_message=True, add_generation_prompt=False)
    generation = asking(say("user", "Count"), say("assistant", Text("One, two,", 300)), prefill=True)
    rendered = real(SMOL).template.render(generation)
    assert list(rendered.tokens) == expected
    assert rendered.marks == ((len(expected), 300),)


def test_a_model_without_a_template_gets_a_transcript():
    generation = asking(say("system", "Be brief."), say("user", "Hi"))
    assert real(GPT2).text(generation) == "System: Be brief.\n\nUser: Hi\n\nAssistant:"
    assert "\n\nUser:" in real(GPT2).template.render(generation).stops
    assert real(GPT2).template.end_tokens == {50256}


def test_the_system_speaks_as_the_user_where_it_must(family):
    text = family("alternating").text(asking(say("system", "Rules"), say("user", "A"), say("user", "B")))
    assert text == "<|im_start|>user\nRules\nA\nB<|im_end|><|im_start|>assistant\n"


def test_each_image_is_one_placeholder():
    model = real(VISION)
    rendered = model.template.render(asking(say("user", Image(b"1"), "Is <image> here?", Image(b"2", 300))))
    assert model.template.decode(rendered.tokens) == (
        "<|im_start|>User:<image>Is <image> here?<image><end_of_utterance>\nAssistant:"
    )
    [placeholder] = model.template.encode("<image>")
    assert (
        rendered.tokens.count(placeholder) == rendered.tokens[: rendered.marks[0][0]].count(placeholder) == 2
    )
    assert rendered.images == (b"1", b"2")


@pytest.mark.parametrize(
    ("generation", "cause"),
    [
        (asking(say("user", Image(b""))), "images"),
        (asking(thinking=True), "thinking"),
        (asking(say("user", "a"), say("assistant", "{"), prefill=True, schema=CITY), "prefilled"),
    ],
)
def test_what_a_model_cannot_do_is_refused_by_name(generation, cause):
    with pytest.raises(UnsupportedError, match=cause):
        real(SMOL).template.render(generation)


def test_bad_input_is_refused():
    template = real(SMOL).template
    with pytest.raises(PromptTooLongError):
        template.render(asking(), max_characters=4)
    with pytest.raises(InvalidInputError, match="surrogate"):
        template.encode("\ud800")
    with pytest.raises(InvalidInputError, match="role"):
        template.render_messages([{"content": "Hi"}])


def test_bad_files_are_refused(tmp_path):
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        Template(tmp_path)
    with pytest.raises(ModelError, match="does not compile"):
        made_up(tmp_path, "{% if %}")


def test_a_template_cannot_reach_python(tmp_path):
    with pytest.raises(InvalidInputError, match="unsafe"):
        made_up(tmp_path, "{{ messages.__class__.__mro__ }}").text(asking())


def test_plain_messages_may_hold_images():
    blocks = [{"type": "image", "image": b"1"}, {"type": "text", "text": "Hi"}]
    rendered = real(VISION).template.render_messages([{"role": "user", "content": blocks}])
    assert rendered == real(VISION).template.render(asking(say("user", Image(b"1"), "Hi")))
    with pytest.raises(InvalidInputError, match="a block is"):
        real(VISION).template.render_messages([{"role": "user", "content": [{"type": "image", "url": "a"}]}])


@pytest.mark.parametrize("name", ["generic", "tagged", "bare", "listed"])
def test_a_reply_of_calls_is_rendered_as_the_next_prompt_begins(family, name):
    template, generation = family(name).template, asking(tools=(WEATHER,))
    reply = say("assistant", ToolCall("a", WEATHER.name, '{"city":"Oslo"}'))
    history = template.render_history(generation, reply).tokens
    result = say("tool", ToolResult("a", (Text("Rain"),)))
    following = template.render(asking(*generation.turns, reply, result, tools=(WEATHER,))).tokens
    assert following[: len(history)] == history
    assert "Oslo" in template.decode(history[-16:]) and history[-1] in template.end_tokens


def test_a_budget_that_cannot_be_enforced_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="budget"):
        made_up(tmp_path, FAMILIES["thinking"], {}).text(asking(thinking=True, thinking_tokens=9))

"""`Prompt`: parts in, by how stable they are; keyword arguments for an SDK out."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import Any, Literal, Self

from reprefix.chat.request import Document, FormatName
from reprefix.errors import InvalidInputError
from reprefix.formats import FORMATS, decode, encode
from reprefix.prompt import parts, render
from reprefix.prompt.breakpoints import marked
from reprefix.prompt.passages import PassageOrder
from reprefix.prompt.turns import ToolCall, Turn, from_message, from_reply, trimmed
from reprefix.providers import Rulebook

RULES = Rulebook()

Facts = str | Mapping[str, Any] | None
Order = Literal["sorted", "given"] | PassageOrder


class Prompt:
    """A prompt never changes: each method gives a longer one. So one can serve every customer and thread.

    The model reads tools, instructions, documents, examples, the customer's section and the history, in that
    order. `history_budget` is in tokens.
    """

    def __init__(
        self,
        instructions: str = "",
        *,
        tools: Iterable[Any] = (),
        documents: parts.Texts = (),
        examples: Iterable[str | Sequence[Any]] = (),
        customer: Facts = None,
        history: Iterable[Mapping[str, Any]] = (),
        history_budget: int | None = None,
        passage_order: Order = "sorted",
    ) -> None:
        if history_budget is not None and history_budget < 1:
            raise InvalidInputError("history_budget must be at least 1 token", "history_budget")
        if passage_order not in ("sorted", "given") and not isinstance(passage_order, PassageOrder):
            raise InvalidInputError('passage_order is "sorted", "given" or a PassageOrder', "passage_order")
        shown = "".join(parts.example(each, "examples") for each in parts.listed(examples, "examples"))
        references = (parts.tagged("document", text) for text in parts.texts(documents, "documents"))
        self._tools = parts.tools(tools)
        self._shared = tuple(filter(None, (*parts.texts(instructions, "instructions"), *references, shown)))
        self._customer = _section("customer", customer)
        self._budget = history_budget
        self._order = passage_order
        self._turns: tuple[Turn, ...] = ()
        self._shared_passages = 0  # how many of the last turn's passages repeat an earlier request's
        self._turns = self.with_history(history)._turns

    def for_customer(self, section: Facts) -> Self:
        """The same prompt with a section for one customer, tenant or project."""
        if self._turns:
            raise InvalidInputError("the customer's section stands ahead of the history: give it first")
        prompt = copy(self)
        prompt._customer = _section("customer", section)
        return prompt

    def with_history(self, messages: Iterable[Mapping[str, Any]]) -> Self:
        """Append stored turns: another prompt's `history`, or messages in the form of OpenAI's chat."""
        stored = parts.plain(parts.listed(messages, "history"), "history")
        return self._append(*(from_message(each, f"history[{index}]") for index, each in enumerate(stored)))

    def user(self, message: str, *, passages: parts.Texts = (), context: Facts = None) -> Self:
        """Append a turn: passages, context such as the date, then the message. It stays as it is sent."""
        if not isinstance(message, str) or not message.strip():
            raise InvalidInputError("the message must be a text that is not empty", "message")
        arranged, shared = self._arrange(parts.texts(passages, "passages"))
        blocks = (
            *(parts.tagged("passage", text) for text in arranged),
            *_section("context", context),
            message,
        )
        prompt = self._append(Turn("user", blocks))
        prompt._shared_passages = shared
        return prompt

    def assistant(self, reply: Any) -> Self:
        """Append the model's turn: a text, or the response as any of the SDKs returns it."""
        return self._append(from_reply(parts.plain(reply, "reply"), len(self._turns)))

    def tool_result(self, call_id: str, result: Any) -> Self:
        return self._append(Turn("tool", (parts.text_of(result, "result"),), call_id=call_id))

    @property
    def has_customer(self) -> bool:
        return bool(self._customer)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of the last reply that have no result yet."""
        return _open_calls(self._turns)

    @property
    def history(self) -> list[Document]:
        """Every turn as plain JSON, to store between requests."""
        return [turn.stored() for turn in self._turns]

    def anthropic(self, model: str, **options: Any) -> dict[str, Any]:
        """Arguments for `client.messages.create`.

        Options, for OpenAI too: `allowed_tools` (names), `require_tool`, and `ttl` ("1h" or "12h").
        Any other, such as `max_tokens`, is passed on.
        """
        return self._render("anthropic", render.anthropic, model, **options)

    def openai_chat(self, model: str, **options: Any) -> dict[str, Any]:
        """Arguments for `client.chat.completions.create`."""
        return self._render("chat", render.chat, model, **options)

    def openai_responses(self, model: str, **options: Any) -> dict[str, Any]:
        """Arguments for `client.responses.create`."""
        return self._render("responses", render.responses, model, **options)

    def gemini(
        self,
        model: str,
        *,
        allowed_tools: Iterable[str] | None = None,
        require_tool: bool = False,
        **config: Any,
    ) -> dict[str, Any]:
        """Arguments for `client.models.generate_content`. Other options go into its `config`."""
        arguments = _own_copy(
            {"model": model, **render.gemini(self._layout(model, allowed_tools, require_tool))}
        )
        return arguments | {"config": _with_settings(arguments["config"], config)}

    def _render(
        self,
        format: FormatName,
        spell: Callable[[render.Layout], Document],
        model: str,
        /,
        allowed_tools: Iterable[str] | None = None,
        require_tool: bool = False,
        ttl: str | None = None,
        **settings: Any,
    ) -> Document:
        body = _own_copy({"model": model, **spell(self._layout(model, allowed_tools, require_tool))})
        request = FORMATS[format].parse(body)
        body = marked(
            request,
            RULES.find(model),
            ttl,
            has_customer=self.has_customer,
            shared_passages=self._shared_passages,
        )
        return _with_settings(body, settings)

    def _layout(self, model: str, allowed_tools: Iterable[str] | None, required: bool) -> render.Layout:
        if not self._turns:
            raise InvalidInputError(
                "the prompt has no message yet: call .user(message), and keep what it returns"
            )
        _require_results(self._turns)
        names = {tool["name"] for tool in self._tools if "name" in tool}
        allowed = None if allowed_tools is None else set(parts.listed(allowed_tools, "allowed_tools"))
        if unknown := (allowed or set()) - names:
            raise InvalidInputError(f"no tool is named {min(map(repr, unknown))}", "allowed_tools")
        if required and (not self._tools or allowed == set()):
            raise InvalidInputError("a tool is required, but none is allowed", "require_tool")
        subset = None if allowed is None or len(allowed) == len(self._tools) else sorted(allowed)
        rules = RULES.find(model) or RULES.named("self-hosted")
        turns = (
            trimmed(self._turns, self._budget * rules.characters_per_token) if self._budget else self._turns
        )
        return render.Layout(self._tools, self._shared + self._customer, turns, subset, required)

    def _arrange(self, passages: list[str]) -> tuple[list[str], int]:
        if passages and isinstance(self._order, PassageOrder):
            return self._order.arrange(passages, behind=hash((self._shared, self._customer, self._turns)))
        return list(dict.fromkeys(passages)) if self._order == "given" else sorted(set(passages)), 0

    def _append(self, *added: Turn) -> Self:
        turns = list(self._turns)
        for turn in added:
            if turn.role != "tool":
                _require_results(turns)
            elif turn.call_id not in (call.id for call in _open_calls(turns)):
                raise InvalidInputError(f"the last reply has no open tool call with the id {turn.call_id!r}")
            turns.append(turn)
        prompt = copy(self)
        prompt._turns, prompt._shared_passages = tuple(turns), 0
        return prompt


def _section(name: str, given: Facts) -> tuple[str, ...]:
    text = parts.facts(given, name)
    return (parts.tagged(name, text),) if text.strip() else ()


def _open_calls(turns: Sequence[Turn]) -> list[ToolCall]:
    answered = set()
    for turn in reversed(turns):
        if turn.role != "tool":
            return [call for call in turn.calls if call.id not in answered]
        answered.add(turn.call_id)
    return []


def _require_results(turns: Sequence[Turn]) -> None:
    if calls := _open_calls(turns):
        raise InvalidInputError(
            f"the call {calls[0].id!r} to {calls[0].name} has no result: call .tool_result()"
        )


def _own_copy(body: Document) -> Document:
    """The caller may edit what it gets."""
    try:
        return decode(encode(body))
    except UnicodeError:
        raise InvalidInputError("the prompt holds half of a surrogate pair") from None


def _with_settings(body: Document, settings: Document) -> Document:
    if "prompt_cache_options" in body and "prompt_cache_options" in settings:
        body["prompt_cache_options"] |= settings.pop("prompt_cache_options")
    if clash := body.keys() & settings.keys():
        raise InvalidInputError(f"the prompt sets {min(clash)} itself", min(clash))
    return body | settings

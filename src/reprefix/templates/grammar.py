"""Writes an outline as a grammar in llguidance's Lark dialect."""

import json

from reprefix.templates.outline import Outline, Thought
from reprefix.templates.schemas import Schema
from reprefix.templates.vocabulary import Vocabulary

_ANY = "/(?s:.*)/"


def write_grammar(outline: Outline, vocabulary: Vocabulary) -> str | None:
    """None if any text will do."""
    thought = outline.thought
    if outline.syntax is None and outline.schema is None and not (thought and thought.budget_tokens):
        return None
    return _Writer(outline, vocabulary).grammar()


class _Writer:
    def __init__(self, outline: Outline, vocabulary: Vocabulary) -> None:
        self._outline = outline
        self._vocabulary = vocabulary
        self._rules: list[str] = []

    def grammar(self) -> str:
        thought = self._thought(self._outline.thought) if self._outline.thought else ""
        start = f"start: {thought} ({' | '.join(self._endings())})"
        return "\n".join([start, *self._rules])

    def _thought(self, thought: Thought) -> str:
        budget = f"max_tokens={thought.budget_tokens}" if thought.budget_tokens else ""
        rest = f'{self._through(thought.closing, budget)} "\\n"{{0,2}}'
        return rest if thought.is_open else f"({self._literal(thought.opening)} {rest})?"

    def _endings(self) -> list[str]:
        outline = self._outline
        endings = [] if outline.must_call else [self._answer()]
        if outline.syntax and outline.tools:
            before, marker = outline.syntax.before, None if outline.must_call else outline.marker
            opening = self._through(marker) if marker else ""
            endings.append(f"{opening} {self._literal(before.removeprefix(marker or ''))} {self._calls()}")
        return endings

    def _answer(self) -> str:
        outline = self._outline
        if outline.schema is not None:
            return self._json(outline.schema)
        if outline.syntax is None:
            return _ANY
        if outline.marker:
            return self._without(outline.marker)
        return self._terminal(f"{_ANY} & ~(/\\s*/ {json.dumps(outline.syntax.before)} {_ANY})")

    def _calls(self) -> str:
        syntax = self._outline.syntax
        assert syntax
        between = self._literal(syntax.between)
        tools = self._outline.tools.items()
        call = self._rule(
            " | ".join(f"{json.dumps(name)} {between} {self._json(schema)}" for name, schema in tools)
        )
        more = self._outline.max_calls - 1 if syntax.separator else 0
        others = f"({self._literal(syntax.separator or '')} {call}){{0,{more}}}" if more else ""
        return f"{call} {others} {self._literal(syntax.after)}"

    def _through(self, marker: str, option: str = "") -> str:
        """Any text, up to and with the first `marker`."""
        if marker in self._vocabulary.controls:
            return f"{self._rule(self._without(marker), option)} {self._literal(marker)}"
        return self._rule(f"{_ANY} {json.dumps(marker)}", "lazy")

    def _without(self, marker: str) -> str:
        return self._terminal(f"{_ANY} & ~({_ANY} {json.dumps(marker)} {_ANY})")

    def _literal(self, text: str) -> str:
        controls = self._vocabulary.controls
        runs = self._vocabulary.split_controls(text)
        return " ".join(f"<[{controls[run]}]>" if run in controls else json.dumps(run) for run in runs)

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _rule(self, body: str, option: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}[{option}]: {body}" if option else f"{name}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

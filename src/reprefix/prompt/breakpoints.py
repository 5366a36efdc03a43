"""Where a built prompt gets its markers. The builder knows which parts repeat, so it need not guess."""

from reprefix.chat.request import Document, MarkerStyle, Request
from reprefix.errors import InvalidInputError
from reprefix.formats import MAX_MARKERS, mark
from reprefix.formats.segments import TTLS
from reprefix.providers import Rules


def marked(
    request: Request, rules: Rules | None, ttl: str | None, *, has_customer: bool, shared_passages: int
) -> Document:
    style = _style(request, rules)
    lifetimes = TTLS[style] if style else {}
    if ttl is not None and (ttl not in lifetimes or (ttl == "12h" and request.format == "chat")):
        raise InvalidInputError(f"{request.model} takes no ttl of {ttl!r} in this API", "ttl")
    if style is None:
        return request.body
    ttl_s = lifetimes[ttl] if ttl else min(lifetimes.values())
    ends = (
        end
        for end in _ends(request, has_customer, shared_passages)
        if end >= 0 and request.segments[end].markable
    )
    chosen = list(dict.fromkeys(ends))[:MAX_MARKERS]
    body = mark(request, dict.fromkeys(chosen, ttl_s), style)
    # OpenAI's own breakpoint would pay to write a question that nobody repeats.
    return (
        body | {"prompt_cache_options": {"mode": "explicit"}} if style == "prompt_cache_breakpoint" else body
    )


def _style(request: Request, rules: Rules | None) -> MarkerStyle | None:
    if request.format == "anthropic":
        return "cache_control"
    if rules and request.format == "chat" and rules.provider == "anthropic":
        return "cache_control"  # as OpenRouter and LiteLLM take it
    return "prompt_cache_breakpoint" if rules and request.format in rules.marker_formats else None


def _ends(request: Request, has_customer: bool, shared_passages: int) -> list[int]:
    """The ends of the parts that other requests repeat, most valuable first.

    The model's minimum is not applied: a marker below it costs nothing, and our token count is an estimate.
    """
    segments = request.segments
    tools = sum(segment.section == "tools" for segment in segments)
    opening = sum(segment.section != "messages" for segment in segments)
    turn = len(segments)
    while turn > opening and segments[turn - 1].role != "assistant":
        turn -= 1
    previous = turn
    while previous > opening and segments[previous - 1].role == "assistant":
        previous -= 1
    continues = turn > opening or tools > 0  # a first question with no tools is often the only one
    return [
        opening - 1 - has_customer,
        len(segments) - 1 if continues else -1,
        previous - 1,  # where the last request ended, however many blocks were added since
        opening - 1,
        turn + shared_passages - 1 if shared_passages else -1,
        tools if opening > tools else -1,  # the instructions
        tools - 1,
    ]

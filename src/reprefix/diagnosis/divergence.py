"""What kept a request from sharing a longer prefix with an earlier one: its content, or where it went."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial

from msgspec.structs import replace

from reprefix.chat.request import Request, Segment
from reprefix.diagnosis.causes import Miss
from reprefix.diagnosis.content import Circumstances, content_text, describe
from reprefix.diagnosis.difference import Difference, first_difference, shared_share
from reprefix.diagnosis.entries import LEAST_TOKENS, is_material
from reprefix.diagnosis.history import Known, Likeness, Visit
from reprefix.diagnosis.observation import SKETCHED_BYTES, Observation
from reprefix.prefix import common_length
from reprefix.providers import Chain
from reprefix.providers.outline import SECTIONS, Links, setting

_LEAST_UNRELATED = 256  # tokens that two conversations must share for their difference to be a fault
_LEAST_RETRIEVED = 1024  # the same in messages, where questions and passages overlap by chance
_LEAST_KEPT_BYTES = 200  # of instructions, for a change to be an edit of them
_COMPARED_PAIRS = 64
_RERENDERED = "The messages only grew, but the chat template renders the earlier ones differently."
_KEEP_TURNS = "Use a chat template that renders a turn the same whatever follows it, and holds no clock."


class Divergences:
    def __init__(self, observations: Sequence[Observation], load: Callable[[int], Request]) -> None:
        self._observations = observations
        self._load = lru_cache(maxsize=16)(load)

    def explain(
        self, visit: Visit, chain: Chain, known: Known, read: int, likes: list[Likeness]
    ) -> Miss | None:
        """Hold the request against the earlier one with which it could have shared most."""
        scale = chain.total / (sum(chain.outline.segments.sizes) or 1)
        likes = [like for like in likes if visit.time - like.earlier.time <= chain.rules.longest.seconds]
        likes.sort(
            key=lambda like: (_same_tokens(chain, like) + like.later_bytes * scale, like.earlier.index)
        )
        for like in reversed(likes[-2:]):
            miss = self._elsewhere(visit, chain, known, read, like) or self._changed(
                visit, chain, known, read, like
            )
            if miss:
                return miss
        return None

    def _elsewhere(self, visit: Visit, chain: Chain, known: Known, read: int, like: Likeness) -> Miss | None:
        """The same content went to another model or cache, or with another setting."""
        new, old = visit.observation, like.earlier.observation
        same = min(_same_tokens(chain, like), like.earlier.tokens)
        if same < chain.rules.minimum_tokens or not is_material(same - max(known.tokens, read), chain):
            return None
        miss = partial(Miss, lost_tokens=same - read, earlier=like.earlier.index)
        if new.model == old.model and new.host != old.host:
            return miss(cause="routed_elsewhere", detail=f"It is warm on {old.host}, and went to {new.host}.")
        if known.extends and not is_material(same - known.tokens, chain, 0.25):
            return None  # it has gone back to a line that it left, and the leaving was the fault
        if new.model != old.model:
            return miss(cause="model_changed", path="model", before=old.model, after=new.model)
        if new.outline.key != old.outline.key:
            return miss(cause="routed_elsewhere", detail="It is warm under another cache key.")
        voids = chain.rules.settings
        changed = sorted(
            {name for name, _ in set(new.outline.settings) ^ set(old.outline.settings)} & set(voids)
        )
        if not changed:
            rerendered = new.outline.tokens and like.common == len(old.outline.segments.ids)
            return (
                miss(cause="history_rewritten", detail=_RERENDERED, remedy=_KEEP_TURNS)
                if rerendered
                else None
            )
        name = min(changed, key=lambda name: SECTIONS.index(voids[name]))
        was, now = (setting(self._load(each.index), name) for each in (like.earlier, visit))
        difference = first_difference(was, now, tuple(name.split("."))) or Difference(name, None, was, now)
        detail = f"A change of {name} voids the cache from the {voids[name]} on."
        return _at(miss(cause="setting_changed", detail=detail), difference, new)

    def _changed(self, visit: Visit, chain: Chain, known: Known, read: int, like: Likeness) -> Miss | None:
        new, old, at = visit.observation, like.earlier.observation, like.common
        segments = new.outline.segments
        if new.model != old.model or at >= min(len(segments.ids), len(old.outline.segments.ids)):
            return None
        if known.extends and not like.continues and any(new.outline.replies[at:]):
            return None  # a new reply, which may well resemble another
        start, scale = chain.tokens[at - 1] if at else 0, chain.total / (sum(segments.sizes) or 1)
        if not _is_fault(round(start + like.later_bytes * scale), chain, known, read, like):
            return None
        was, now = self._load(like.earlier.index).segments, self._load(visit.index).segments
        shared = _shared_bytes(was, now, old.outline.segments, segments, at)
        was_steady = self._uses[old.outline.segments.ids[at]] > 1
        edited = was_steady and now[at].section == "system" and shared[0] >= _LEAST_KEPT_BYTES
        if edited and like.continues:  # but for the edit, this conversation would have read all of it
            shared[0] = min(segments.sizes[at], old.outline.segments.sizes[at])
        elif not like.continues and shared[0] < 0.9 * segments.sizes[at] and _only_overlap(was[at], now[at]):
            shared[0] = 0
        reusable = min(start + round(sum(shared) * scale), like.earlier.tokens)
        if not _is_fault(reusable, chain, known, read, like, edited) or _is_other_template(shared, new, like):
            return None
        steady = was_steady or self._uses[segments.ids[at]] > 1
        change = describe(was, now, at, Circumstances(like.continues, steady, like.earlier.broke_at == at))
        visit.broke_at = at
        head = (change.difference.offset or 0) / max(1, len(content_text(now[at]))) * segments.sizes[at]
        miss = Miss(
            cause=change.cause,
            lost_tokens=reusable - read,
            earlier=like.earlier.index,
            detail=change.detail,
            remedy=change.remedy,
            break_tokens=start + round(head * scale),
        )
        if (
            change.cause in ("volatile_text", "content_changed")
            and not like.continues
            and (sum(shared) - head) * scale < LEAST_TOKENS
        ):
            miss = _with_varying_tail(miss, chain, now[at])
        return _at(miss, change.difference, new)

    @cached_property
    def _uses(self) -> Counter[int]:
        """How many requests of the whole log send each block of instructions."""
        uses: Counter[int] = Counter()
        for observation in self._observations:
            segments = observation.outline.segments
            uses.update(segments.ids[segments.starts[1] : segments.starts[2]])
        return uses


def _same_tokens(chain: Chain, like: Likeness) -> int:
    blocks, old_blocks = chain.outline.blocks, like.earlier.observation.outline.blocks
    count = common_length(blocks.ids, old_blocks.ids) if blocks and old_blocks else 0
    return max(
        chain.finest[1][count - 1] if count else 0, chain.tokens[like.common - 1] if like.common else 0
    )


def _is_fault(
    reusable: int, chain: Chain, known: Known, read: int, like: Likeness, edited: bool = False
) -> bool:
    """Whether reading `reusable` tokens is worth a change, and is more than chance would give."""
    gain, messages = reusable - known.tokens, chain.outline.segments.starts[2]
    if reusable < chain.rules.minimum_tokens or gain < 0:
        return False
    if like.continues:
        return is_material(reusable - read, chain, 0.01)
    if like.common >= messages and like.common >= like.earlier.observation.outline.segments.starts[2]:
        if gain < min(_LEAST_RETRIEVED, (chain.total - known.tokens) / 2):
            return False
    elif edited or 2 * gain >= (chain.tokens[messages - 1] if messages else 0) - known.tokens:
        gain = reusable - read  # much the same template: the change cost all that precedes it too
    return is_material(min(gain, reusable - read), chain, 0.05, _LEAST_UNRELATED)


def _shared_bytes(
    was: Sequence[Segment], now: Sequence[Segment], old: Links, new: Links, at: int
) -> list[float]:
    """For each segment from `at` on, how much of it the earlier request holds too."""
    held = set(old.ids[at:])
    shared = [float(size if id in held else 0) for id, size in zip(new.ids[at:], new.sizes[at:], strict=True)]
    others = [index for index in range(at, len(now)) if not shared[index - at]]
    texts = {was[index].text for index in range(at, len(was)) if old.sizes[index] >= SKETCHED_BYTES} - {None}
    by_place = {segment.location: segment for segment in was[at:]} | {now[at].location: was[at]}
    pairs = 0
    for index in others:
        segment, size = now[index], new.sizes[index]
        twin = by_place.get(segment.location)
        if (twin and twin.value == segment.value) or (size >= SKETCHED_BYTES and segment.text in texts):
            shared[index - at] = size
        elif (
            twin and _worth_comparing(segment, size, index == at) and (pairs := pairs + 1) <= _COMPARED_PAIRS
        ):
            shared[index - at] = size * shared_share(content_text(twin), content_text(segment))
    return shared


def _worth_comparing(segment: Segment, size: int, first: bool) -> bool:
    """Past the first difference, a reply or a short turn is new unless it is the very same."""
    turn = segment.section == "messages" and (segment.role == "assistant" or size < SKETCHED_BYTES)
    return segment.kind != "image" and (first or not turn)


def _only_overlap(was: Segment, now: Segment) -> bool:
    """Excerpts of one source start apart, and one ends inside the other. A template's texts do not."""
    old, new, probe = content_text(was), content_text(now), _LEAST_KEPT_BYTES
    return old[:probe] != new[:probe] and (old[-probe:] in new[:-probe] or new[-probe:] in old[:-probe])


def _is_other_template(shared: list[float], new: Observation, like: Likeness) -> bool:
    """Other tools under other instructions belong to another agent, however many tools are the same."""
    sizes, (_, system, messages) = new.outline.segments.sizes, new.outline.segments.starts
    old = like.earlier.observation.outline.segments
    if like.continues or like.common >= max(system, old.starts[1]) or system == messages:
        return False
    kept = sum(shared[system - like.common : messages - like.common]) / max(1, sum(sizes[system:messages]))
    kept_tools = sum(sizes[: like.common]) + sum(shared[: system - like.common])
    few_tools = 2 * kept_tools < max(sum(sizes[:system]), sum(old.sizes[: old.starts[1]]))
    return kept < (1 if few_tools else 0.5)


def _with_varying_tail(miss: Miss, chain: Chain, segment: Segment) -> Miss:
    """Nothing stable follows the change: the order is right, but markers cache whole blocks only."""
    remedy = "Split this block where it starts to vary, and put a cache marker on the first part."
    if segment.section != "messages":
        return replace(miss, remedy=remedy + " `reprefix proxy --repair` does so.")
    asked = chain.markers or chain.outline.message_ends
    return replace(miss, cause="breakpoint_misplaced" if asked else "no_breakpoint", remedy=remedy)


def _at(miss: Miss, difference: Difference, observation: Observation) -> Miss:
    offset = difference.offset if observation.text_kept else None
    return replace(
        miss, path=difference.path, offset=offset, before=difference.before, after=difference.after
    )

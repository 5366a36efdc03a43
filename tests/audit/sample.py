"""A morning of synthetic traffic. `python -m tests.audit.sample FILE` writes it, for the README's picture."""

import random
import sys
from pathlib import Path

from tests.audit.exchanges import Traffic, write
from tests.diagnosis.prompts import Prompt, prose, tool

SUPPORT = "You are the support agent of Acme Air. {}Help with bookings, changes and refunds.\n" + prose(
    "support", 30_000
)
REVIEWER = Prompt(
    ("You review pull requests.\n" + prose("review", 16_000),),
    tuple(map(tool, ("grep", "read_file", "run_tests", "comment"))),
)
HANDBOOK = Prompt(("Answer from the staff handbook.\n" + prose("handbook", 40_000),), (), model="gpt-4.1")


def calls(conversations):
    """A release at 10:00 puts a clock into the support prompt, and another at 12:00 takes it out."""
    pick = random.Random(1)
    for number in range(conversations):
        start = pick.triangular(0, 14_400)
        support, review = Prompt().asking(number), REVIEWER.asking(-number)
        for at in (start + 40 * turn for turn in range(4)):
            clock = f"It is {9 + at // 3600:02.0f}:{at % 3600 // 60:02.0f}:{at % 60:06.3f}. " * (
                3600 < at < 10_800
            )
            yield at, support.but(system=(SUPPORT.format(clock),)), "anthropic", "support-agent"
            support = support.next_turn(700)
        for at in (start, start + 30, start + pick.choice((60, 60, 500))):
            tools = pick.sample(review.tools, 4) if pick.random() < 0.25 else review.tools
            yield at, review.but(tools=tuple(tools)), "anthropic", "code-review"
            review = review.next_turn(3000)
        yield start, HANDBOOK.asking(number), "gpt-4o", "handbook-search"


def records(conversations=20):
    traffic = Traffic()
    for at, prompt, api, label in sorted(calls(conversations), key=lambda call: call[0]):
        traffic.send(prompt, at, api, template=label)
    return traffic.records


if __name__ == "__main__":
    write(Path(sys.argv[1]), records(600))

"""The fuzzer, with one more target: `audit`, from a damaged log to all three reports.

python -m benchmarks.audit_fuzz [--seconds N] [--seed N] audit
"""

import tempfile
from pathlib import Path

import msgspec

from benchmarks import fuzz
from reprefix.audit import page, terminal
from reprefix.audit.analysis import audit
from tests.audit.exchanges import exchange
from tests.diagnosis.prompts import APIS, Prompt, prose
from tests.logs.records import EVERY_RECORD

_FIRST = Prompt((prose("rules", 5000),))
_PROMPTS = (_FIRST, _FIRST.next_turn().but(system=(f"It is 9:41. {_FIRST.system[0]}",)))
_CALLS = [exchange(api, prompt, at, (5000, 0, 0)) for api in APIS for at, prompt in enumerate(_PROMPTS)]
_OPENING = b"".join(msgspec.json.encode(call) + b"\n" for call in _CALLS[::2])


def report(raw):
    """Sound requests come first, so that damaged ones are held against them."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder) / "log").write_bytes(_OPENING + raw)
        found = audit([log])
    assert terminal.render(found, 80, 24) and terminal.render(found, 80, 24, everything=True)
    assert msgspec.json.encode(found)
    if len(raw) % 16 == 0:  # compiling the page's template takes longer than all the rest
        assert page.render(found).encode()


TARGET = fuzz.Target(report, [*EVERY_RECORD, *_CALLS * 2], b"\n".join)

if __name__ == "__main__":
    fuzz.TARGETS["audit"] = TARGET
    fuzz.main()

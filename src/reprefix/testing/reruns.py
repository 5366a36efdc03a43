"""Finds clocks, random ids and set order in a prompt-building function, by calling it in new processes."""

import inspect
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import cloudpickle

from reprefix.chat.request import Request, Segment
from reprefix.diagnosis import Miss
from reprefix.errors import InvalidInputError
from reprefix.testing.assertions import RULES, first_change, instabilities, parse_run
from reprefix.testing.failure import CacheAssertionError

TIME_LIMIT_S = 120
_LATER_S = 86_400 + 3_661.001  # a day, and one of each smaller unit, so that a time of day changes too
_OTHER_SEEDS = (2, 3, 4)  # under one alone, a small set often keeps its order

# The clock moves before anything is imported, so that a constant made at import shows too.
_PROGRAM = """
import sys
folder, now, *sys.path[:] = sys.argv[1:]
import asyncio, inspect, pathlib, pickle, time_machine, cloudpickle
with time_machine.travel(float(now), tick=False):
    try:
        call = pickle.loads(pathlib.Path(folder, "call").read_bytes())
    except ImportError:
        sys.excepthook(*sys.exc_info())
        sys.exit(3)
    built = call()
    built = asyncio.run(built) if inspect.iscoroutine(built) else built
if hasattr(built, "openai_chat"):
    built = (built if built.history else built.user("?")).openai_chat("")
pathlib.Path(folder, "built").write_bytes(cloudpickle.dumps(built))
"""
_NOT_IMPORTABLE = 3
_PICKLING = Lock()  # cloudpickle has one registry for the process


@dataclass(frozen=True, slots=True)
class _Conditions:
    now: float
    hash_seed: int


def assert_deterministic(build: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Fail if `build(*args, **kwargs)` gives another prefix a day later, or under another hash seed.

    It returns a request, a list of messages, a text or a `Prompt`. Its last message may vary.
    """
    __tracebackhide__ = True
    run = partial(_run, partial(build, *args, **kwargs))
    first = _Conditions(time.time(), hash_seed=1)
    others = [_Conditions(first.now + _LATER_S, seed) for seed in _OTHER_SEEDS]
    expected = run(first)
    with ThreadPoolExecutor() as pool:
        for conditions, built in zip(others, pool.map(run, others), strict=True):
            if misses := _changes(expected, built):
                if _changes(expected, run(first)):
                    when = "on every run, as with a random id"
                elif _changes(expected, run(replace(conditions, hash_seed=first.hash_seed))):
                    when = "with the clock"
                else:
                    when = "with the hash seed, as the order of a set does"
                raise CacheAssertionError(f"The prompt's prefix changes {when}.", misses)


def _changes(old: Any, new: Any) -> list[tuple[int, Miss]]:
    requests = parse_run(map(_as_request, (old, new)), model=None)
    before, after = map(_prefix, requests)
    change = first_change(before, after, 0, RULES.named("self-hosted"))
    return instabilities(requests) or ([(1, change)] if change else [])


def _as_request(built: Any) -> Any:
    if isinstance(built, str):
        built = [{"role": "system", "content": built}]
    return {"messages": built} if isinstance(built, list) else built


def _prefix(request: Request) -> list[Segment]:
    """All but the last message, unless that is all there is."""
    last = request.segments[-1].message if request.segments else None
    ahead = [each for each in request.segments if each.section != "messages" or each.message != last]
    return ahead or list(request.segments)


def _run(call: "partial[Any]", conditions: _Conditions, by_value: bool = False) -> Any:
    with TemporaryDirectory(prefix="reprefix-") as folder:
        Path(folder, "call").write_bytes(_pickled(call, by_value))
        command = [sys.executable, "-c", _PROGRAM, folder, repr(conditions.now), *sys.path]
        environment = os.environ | {"PYTHONHASHSEED": str(conditions.hash_seed)}
        try:
            ended = subprocess.run(command, env=environment, capture_output=True, timeout=TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            raise InvalidInputError(f"the function did not return within {TIME_LIMIT_S} s") from None
        if ended.returncode == _NOT_IMPORTABLE and not by_value:
            return _run(call, conditions, by_value=True)
        if ended.returncode:
            raise InvalidInputError(
                f"the function failed in a new process:\n{ended.stderr.decode(errors='replace')}"
            )
        return pickle.loads(Path(folder, "built").read_bytes())


def _pickled(call: "partial[Any]", by_value: bool) -> bytes:
    """A test runner may load a module under a name that cannot be imported. Then its code travels too."""
    with _PICKLING, ExitStack() as stack:
        if by_value and (module := inspect.getmodule(call.func)):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(call))
        except (TypeError, pickle.PicklingError) as error:
            raise InvalidInputError(
                f"the function and its arguments must survive pickling: {error}"
            ) from error

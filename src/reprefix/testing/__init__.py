"""Lets an application's own tests fail when a change breaks prompt caching. It needs no key or network."""

from reprefix.testing.assertions import assert_hit_rate, assert_stable_prefix
from reprefix.testing.failure import CacheAssertionError
from reprefix.testing.recorder import Recording, record
from reprefix.testing.reruns import assert_deterministic

__all__ = [
    "CacheAssertionError",
    "Recording",
    "assert_deterministic",
    "assert_hit_rate",
    "assert_stable_prefix",
    "record",
]

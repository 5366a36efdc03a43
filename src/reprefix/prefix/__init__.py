"""Prefixes in memory (the tree) and outside it (chained digests)."""

from reprefix.prefix.digests import chain, digest
from reprefix.prefix.tree import Match, Pin, PrefixTree, common_length

__all__ = ["Match", "Pin", "PrefixTree", "chain", "common_length", "digest"]

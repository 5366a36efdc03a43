"""Sums to do beforehand: KV memory, cost, and hit rate by capacity."""

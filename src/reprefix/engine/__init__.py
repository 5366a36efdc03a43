"""Runs a model over a paged KV cache that requests share."""

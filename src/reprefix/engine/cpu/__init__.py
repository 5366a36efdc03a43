"""The tuned path for x86-64: Numba kernels over bfloat16 weights and KV, summing in float32.

A row's result never depends on the rows beside it, so a cache hit gives the same bits as a cold run.
"""

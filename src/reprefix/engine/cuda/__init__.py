"""The tuned path for NVIDIA cards: Triton kernels over bfloat16 weights and KV, replayed as CUDA graphs."""

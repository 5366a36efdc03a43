"""Times the engine on a GPU, beside Transformers' continuous batching and the limit of the card."""

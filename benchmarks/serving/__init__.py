"""Times OpenAI-compatible servers side by side on workloads that share prefixes."""

"""`reprefix serve`: the OpenAI, Anthropic and Gemini APIs in front of the engine."""

"""A stand-in for Anthropic and OpenAI that bills by their caching rules and gives their 400s.

It shares no code with reprefix, so that it is a check on it. A token is four characters.
"""

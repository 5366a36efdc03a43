"""Parts for prompts, and the four official SDKs behind one face."""

from contextlib import contextmanager

import anthropic
import openai
from google import genai

POLICY = " ".join(f"Rule {n}: a bag of class {n} may weigh {n + 20} kilograms." for n in range(400))
SCHEMA = {"type": "object", "properties": {"reason": {"type": "string"}, "answer": {"type": "string"}}}
TOOLS = [
    {"name": "weigh", "description": "Weigh a bag.", "input_schema": SCHEMA},
    {"type": "function", "function": {"name": "book", "description": "Book a seat.", "parameters": SCHEMA}},
]
MODELS = {
    "anthropic": "claude-sonnet-4-6",
    "openai_chat": "gpt-5.6",
    "openai_responses": "gpt-5.6",
    "gemini": "gemini-2.5-flash",
}


@contextmanager
def sender(api, url):
    """Gives `send(prompt, **options)`, which calls the SDK with what the prompt renders."""
    if api == "anthropic":
        client = anthropic.Anthropic(base_url=url, api_key="key")
        create, settings = client.messages.create, {"max_tokens": 10}
    elif api == "gemini":
        client = genai.Client(api_key="key", http_options={"base_url": url})
        create, settings = client.models.generate_content, {}
    else:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
        create, settings = (client.chat.completions if api == "openai_chat" else client.responses).create, {}
    with client:
        yield lambda prompt, **options: create(**getattr(prompt, api)(MODELS[api], **settings, **options))

import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.server.running import MODEL


class Sum(BaseModel):
    total: int


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_pydantic_ai_completes_a_tool_loop(server, key, kind):
    def settings(context):
        # So small a model does not choose well between calling and answering.
        return {
            "temperature": 0,
            "max_tokens": 80,
            "tool_choice": "required" if context.run_step == 1 else "none",
        }

    async with AsyncOpenAI(base_url=f"{server.url}/v1", api_key=key) as client:
        model = kind(MODEL, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, tools=[add], output_type=NativeOutput(Sum), model_settings=settings)
        result = await agent.run("Use the tool to add 17 and 25.")
    returned = [
        part for message in result.all_messages() for part in message.parts if part.part_kind == "tool-return"
    ]
    assert [part.content for part in returned] == [42]
    assert result.output == Sum(total=42)
    assert result.usage.cache_read_tokens > 100

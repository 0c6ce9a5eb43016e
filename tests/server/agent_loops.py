"""Python's agent frameworks, each through a tool loop. It runs in an environment of its own.

It prints a line of JSON for each loop. All settings are the defaults, but for the server's address.
"""

import asyncio
import json
import sys

import agents
import langchain.agents
import openai
import pydantic_ai
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL, QUESTION = sys.argv[1:]
OPENAI, ANTHROPIC = ({"base_url": url, "api_key": "none"} for url in (f"{URL}/v1", URL))
calls = []


def double(number: int) -> int:
    """Twice a number."""
    calls.append(number)
    return 2 * number


async def with_agents_sdk(model, is_streamed):
    agent = agents.Agent("Helper", tools=[agents.function_tool(double)], model=model)
    if not is_streamed:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(model, is_streamed):
    agent = pydantic_ai.Agent(model, tools=[double])
    if not is_streamed:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as result:
        return await result.get_output()


async def with_langchain(model, is_streamed):
    agent, state = langchain.agents.create_agent(model, [double]), {"messages": [QUESTION]}
    if not is_streamed:
        return (await agent.ainvoke(state))["messages"][-1].text
    updates = agent.astream(state, stream_mode=["messages", "values"])
    return [each async for mode, each in updates if mode == "values"][-1]["messages"][-1].text


async def main():
    # It would send its traces to OpenAI.
    agents.set_tracing_disabled(True)
    client, provider = openai.AsyncOpenAI(**OPENAI), OpenAIProvider(**OPENAI)
    for loop, api, model in [
        (with_agents_sdk, "responses", agents.OpenAIResponsesModel("m", client)),
        (with_agents_sdk, "chat", agents.OpenAIChatCompletionsModel("m", client)),
        (with_pydantic_ai, "responses", OpenAIResponsesModel("m", provider=provider)),
        (with_pydantic_ai, "chat", OpenAIChatModel("m", provider=provider)),
        (
            with_pydantic_ai,
            "messages",
            AnthropicModel("m", provider=AnthropicProvider(**ANTHROPIC)),
        ),
        (with_langchain, "responses", ChatOpenAI(model="m", use_responses_api=True, **OPENAI)),
        (with_langchain, "chat", ChatOpenAI(model="m", **OPENAI)),
        (with_langchain, "messages", ChatAnthropic(model="m", **ANTHROPIC)),
    ]:
        for is_streamed in (False, True):
            calls.clear()
            answer = await loop(model, is_streamed)
            print(
                json.dumps(
                    {"loop": [loop.__name__, api, is_streamed], "calls": calls, "answer": answer}
                )
            )


asyncio.run(main())

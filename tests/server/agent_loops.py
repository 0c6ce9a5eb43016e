"""Two agent frameworks, each through a tool loop. It runs in an environment of its own."""

import sys

import agents
import openai
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

URL, MODEL = sys.argv[1:]
QUESTION = "What is the weather in Oslo? Use the tool."
asked = []


def get_weather(city: str) -> str:
    """The weather in a city."""
    asked.append(city)
    return "17 degrees"


def client():
    return openai.AsyncOpenAI(base_url=f"{URL}/v1", api_key="none", max_retries=0)


def report(name, answer):
    print(name, asked, repr(answer))
    assert asked[:1] == ["Oslo"]
    assert answer
    asked.clear()


agents.set_tracing_disabled(True)
for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
    settings = agents.ModelSettings(tool_choice="required", temperature=0, max_tokens=60)
    tools = [agents.function_tool(get_weather)]
    agent = agents.Agent(
        "Helper", tools=tools, model=kind(MODEL, client()), model_settings=settings
    )
    report(kind.__name__, agents.Runner.run_sync(agent, QUESTION).final_output)


def settings_for(context):
    first = {"tool_choice": "required"} if context.run_step == 1 else {}
    return {"temperature": 0, "max_tokens": 60, "parallel_tool_calls": False, **first}


for kind in (OpenAIResponsesModel, OpenAIChatModel):
    model = kind(MODEL, provider=OpenAIProvider(openai_client=client()))
    agent = pydantic_ai.Agent(model, tools=[get_weather], model_settings=settings_for)
    report(kind.__name__, agent.run_sync(QUESTION).output)

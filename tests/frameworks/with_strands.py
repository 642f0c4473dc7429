from strands import Agent, tool
from strands.models.openai import OpenAIModel


def run_agent(name, agent_tool, text):
    model = OpenAIModel(model_id="m")
    return str(
        Agent(name=name, model=model, tools=[agent_tool], callback_handler=None)(text)
    ).strip()


@tool
def weather(city: str) -> str:
    """The temperature."""
    return f"4°C in {city}"


@tool
def research(city: str) -> str:
    """Asks a researcher."""
    return run_agent("researcher", weather, city)


print(run_agent("planner", research, "Where to?"))

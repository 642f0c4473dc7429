"""A LangGraph agent. Needs OPENAI_API_KEY and langchain-openai; writes to trajectories/."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import relay

relay.instrument()
relay.Console().register()
relay.AtifSink("trajectories").register()


def weather(city: str) -> str:
    """The temperature in a city."""
    return f"4°C in {city}"


def clock(city: str) -> str:
    """The time in a city."""
    return f"noon in {city}"


model = ChatOpenAI(model="gpt-4.1-mini").bind_tools([weather, clock])


def think(state: MessagesState):
    return {"messages": [model.invoke([("system", "Be brief."), *state["messages"]])]}


graph = StateGraph(MessagesState)
graph.add_node(think)
graph.add_node("tools", ToolNode([weather, clock]))
graph.add_edge(START, "think")
graph.add_conditional_edges("think", tools_condition)
graph.add_edge("tools", "think")

state = graph.compile(name="guide").invoke({"messages": [("user", "What is it like in Oslo?")]})
print(state["messages"][-1].text)

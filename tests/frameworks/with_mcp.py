"""A client, which starts this same file as its server."""

import asyncio
import os
import sys

import openai
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.server.mcpserver import MCPServer

import relay


def call_model(text):
    messages = [{"role": "user", "content": text}]
    return openai.OpenAI().chat.completions.create(model="m", messages=messages)


def research(city: str) -> str:
    return call_model(call_model(city).choices[0].message.content).choices[0].message.content


@relay.agent
async def planner():
    # The server is recorded, or replayed, as this process is.
    options = sys.orig_argv[sys.orig_argv.index("run") : -1]
    command = ["-m", "relay", *options, __file__, "serve"]
    server = StdioServerParameters(command=sys.executable, args=command, env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        call_model("Where to?")
        result = await session.call_tool("research", {"city": "Oslo"})
    return call_model(f"So: {result.content[0].text}").choices[0].message.content


if sys.argv[1:]:
    (mcp_server := MCPServer("research", log_level="ERROR")).tool()(research)
    mcp_server.run()
else:
    print(asyncio.run(planner()))

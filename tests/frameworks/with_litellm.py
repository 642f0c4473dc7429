import asyncio

import litellm


async def run_agent(model, tool, text):
    messages = [{"role": "user", "content": text}]
    tools = [{"type": "function", "function": {"name": tool, "parameters": {"type": "object"}}}]
    while True:
        response = await litellm.acompletion(model, messages, tools=tools, max_tokens=99)
        messages.append(message := response.choices[0].message)
        if not message.tool_calls:
            return message.content
        result = await run_agent("anthropic/m", "weather", "Oslo") if tool == "research" else "4°C"
        messages.append(
            {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}
        )


print(asyncio.run(run_agent("openai/m", "research", "Where to?")))

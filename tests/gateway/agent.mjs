// A planner whose tools run concurrent subagents. Usage: node agent.mjs CLIENT PROMPT

import { argv } from "node:process";
import { z } from "zod";

/**
 * @typedef {{ city: string }} ToolInput
 * @typedef {Record<string, (input: ToolInput) => Promise<string>>} Tools
 * @typedef {(instructions: string, prompt: string, tools: Tools) => Promise<string>} RunAgent
 */

const MAX_STEP_COUNT = 4;
const inputSchema = z.object({ city: z.string() });
const parameters = {
  type: /** @type {const} */ ("object"),
  properties: { city: { type: "string" } },
};

/** @type {RunAgent} */
async function runChatAgent(instructions, prompt, tools) {
  const { OpenAI } = await import("openai");
  const runner = new OpenAI().chat.completions.runTools({
    model: "gpt-5",
    stream: true,
    messages: [
      { role: "system", content: instructions },
      { role: "user", content: prompt },
    ],
    tools: Object.entries(tools).map(([name, execute]) => ({
      type: "function",
      function: { name, description: name, parameters, parse: JSON.parse, function: execute },
    })),
  });
  return (await runner.finalContent()) ?? "";
}

/** @type {RunAgent} */
async function runResponsesAgent(instructions, prompt, tools) {
  const { OpenAI } = await import("openai");
  const client = new OpenAI();
  const settings = {
    model: "gpt-5",
    instructions,
    tools: Object.keys(tools).map((name) => ({
      type: /** @type {const} */ ("function"),
      name,
      parameters,
      strict: false,
    })),
  };
  const { id, output } = await client.responses.create({ ...settings, input: prompt });
  const results = output
    .filter((item) => item.type === "function_call")
    .map(async (call) => ({
      type: /** @type {const} */ ("function_call_output"),
      call_id: call.call_id,
      output: await tools[call.name](JSON.parse(call.arguments)),
    }));
  const input = await Promise.all(results);
  const response = await client.responses.create({ ...settings, previous_response_id: id, input });
  return response.output_text;
}

/** @type {RunAgent} */
async function runAnthropicAgent(instructions, prompt, tools) {
  const { Anthropic } = await import("@anthropic-ai/sdk");
  const { betaZodTool } = await import("@anthropic-ai/sdk/helpers/beta/zod");
  const message = await new Anthropic().beta.messages.toolRunner({
    model: "claude-test",
    max_tokens: 1000,
    system: instructions,
    messages: [{ role: "user", content: prompt }],
    tools: Object.entries(tools).map(([name, run]) =>
      betaZodTool({ name, description: name, inputSchema, run }),
    ),
  });
  return message.content.map((block) => (block.type === "text" ? block.text : "")).join("");
}

/**
 * @param {import("ai").LanguageModel} model
 * @returns {RunAgent}
 */
function createVercelAgent(model) {
  return async (instructions, prompt, tools) => {
    const { stepCountIs, streamText, tool } = await import("ai");
    return streamText({
      model,
      instructions,
      prompt,
      maxOutputTokens: 1000,
      stopWhen: stepCountIs(MAX_STEP_COUNT),
      telemetry: { isEnabled: false },
      tools: Object.fromEntries(
        Object.entries(tools).map(([name, execute]) => [name, tool({ inputSchema, execute })]),
      ),
    }).text;
  };
}

/** @type {Record<string, () => Promise<RunAgent>>} */
const agentLoaders = {
  "openai-chat": async () => runChatAgent,
  "openai-responses": async () => runResponsesAgent,
  anthropic: async () => runAnthropicAgent,
  "vercel-openai": async () => createVercelAgent((await import("@ai-sdk/openai")).openai("gpt-5")),
  "vercel-anthropic": async () =>
    createVercelAgent((await import("@ai-sdk/anthropic")).anthropic("claude-test")),
};

const [clientName, userPrompt] = argv.slice(2);
const runAgent = await agentLoaders[clientName]();

/** @param {ToolInput} input */
function researchCity({ city }) {
  return runAgent("You research.", `Research ${city}`, { get_weather: async () => `4°C: ${city}` });
}

const plannerTools = { research_first: researchCity, research_second: researchCity };
console.log(await runAgent("You plan.", userPrompt, plannerTools));

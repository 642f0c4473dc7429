// Calls a URL that is in no variable. Usage: node direct.mjs URL CLIENT...

import { exec, execSync } from "node:child_process";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { request as requestHttps } from "node:https";
import { connect } from "node:net";
import { argv, env } from "node:process";
import { text } from "node:stream/consumers";

const [url, ...clientNames] = argv.slice(2);
const body = JSON.stringify({ model: "gpt-5", messages: [{ role: "user", content: "Hi" }] });
const tlsOptions = { ca: env.TEST_CA };

/** @param {Response} response */
async function getStatus(response) {
  const urls = [response.url, response.clone().url];
  await response.text();
  return urls.every((item) => item.startsWith(url)) ? response.status : urls;
}

/**
 * @param {string} baseUrl
 * @param {object} [options]
 */
function postChat(baseUrl, options) {
  return fetch(`${baseUrl}/v1/chat/completions`, { method: "POST", body, ...options });
}

/** @type {Record<string, () => Promise<unknown>>} */
const clients = {
  fetch: () => postChat(url).then(getStatus),
  redirected: async () => (await postChat(url)).url,
  unreachable: () => postChat("http://127.0.0.1:2").catch((error) => error.cause.code),
  async ownServer() {
    const server = createServer((incoming, outgoing) => outgoing.end(incoming.url));
    await once(server.listen(0, "127.0.0.1").unref(), "listening");
    const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
    const headers = { connection: "close" };
    return (await postChat(`http://127.0.0.1:${port}`, { headers })).text();
  },
  async mock() {
    const { MockAgent } = await import("undici");
    const dispatcher = new MockAgent();
    dispatcher.get(url).intercept({ path: "/v1/chat/completions", method: "POST" }).reply(204);
    return (await postChat(url, { dispatcher })).status;
  },
  async variableMock() {
    const { MockAgent } = await import("undici");
    const dispatcher = new MockAgent();
    dispatcher.get(url).intercept({ path: "/v1/chat/completions", method: "POST" }).reply(204);
    const baseUrl = String(env.OPENAI_BASE_URL).replace(/\/v1$/, "");
    const mocked = await postChat(baseUrl, { dispatcher });
    const unmatched = await postChat(baseUrl, { dispatcher: new MockAgent() });
    await unmatched.text();
    return [mocked.status, unmatched.status].join();
  },
  async children() {
    const command = 'printf %s "$OPENAI_BASE_URL"';
    const outputs = [String(execSync(command)), await text(exec(command).stdout ?? process.stdin)];
    const gatewayUrl = `${JSON.parse(String(env.RELAY_GATEWAY)).url}openai`;
    return outputs.every((output) => output === gatewayUrl) ? "gateway" : outputs;
  },
  async unreachableRequest() {
    const undici = await import("undici");
    const options = { method: /** @type {const} */ ("POST"), body };
    return undici.request("http://127.0.0.1:2/v1/messages", options).catch((error) => error.code);
  },
  async pool() {
    const { Pool } = await import("undici");
    return postChat(url, { dispatcher: new Pool(url) }).then(getStatus);
  },
  request: () => fetch(new Request(`${url}/v1/messages`, { method: "POST", body })).then(getStatus),
  ambiguous: () => fetch(`${url}/llm/messages`, { method: "POST", body }).then(getStatus),
  other: () => fetch(`${url}/inbox/messages`, { method: "POST", body: "{}" }).then(getStatus),
  async undici() {
    const undici = await import("undici");
    undici.setGlobalDispatcher(new undici.ProxyAgent(url));
    const proxiedUrl = "http://127.0.0.1:2"; // Only the proxy answers for it.
    await (await postChat(proxiedUrl)).text();
    const options = { method: /** @type {const} */ ("POST"), body };
    await (await undici.fetch(`${proxiedUrl}/v1/chat/completions`, options)).text();
    const response = await undici.request(`${proxiedUrl}/v1/chat/completions`, options);
    await response.body.text();
    return response.statusCode;
  },
  async http() {
    const { hostname, port } = new URL(url);
    const options = { hostname, port, path: "/v1/chat/completions", method: "POST" };
    const [response] = await once(request(options).end(body), "response");
    await text(response);
    return response.statusCode;
  },
  async tlsFetch() {
    const { Agent } = await import("undici");
    return postChat(url, { dispatcher: new Agent({ connect: tlsOptions }) }).then(getStatus);
  },
  async tlsHttps() {
    const outgoing = requestHttps(`${url}/v1/chat/completions`, { method: "POST", ...tlsOptions });
    const [response] = await once(outgoing.end(body), "response");
    await text(response);
    return response.statusCode;
  },
  async tlsError() {
    const { Agent } = await import("undici");
    const dispatcher = new Agent({ connect: { ca: [] } });
    return postChat(url, { dispatcher }).catch((error) => error.cause.code);
  },
  async tlsDispatcher() {
    const { Agent } = await import("undici");
    const options = { origin: url, path: "/v1/chat/completions", method: "POST", body };
    const response = await new Agent({ connect: tlsOptions }).request(options);
    await response.body.text();
    return response.statusCode;
  },
  async socket() {
    const { hostname, port } = new URL(url);
    const socket = connect(Number(port), hostname);
    await once(socket, "connect");
    socket.destroy();
    return "connected";
  },
};

for (const name of clientNames) console.log(await clients[name]().catch(() => "failed"));

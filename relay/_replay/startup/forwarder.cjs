// Sends a request upstream for the gateway, with connection options that only this process can
// apply, such as a client certificate or a `lookup` function. The gateway uses it as a proxy.
"use strict";

const { AsyncLocalStorage } = require("node:async_hooks");
const { randomUUID } = require("node:crypto");
const { createServer } = require("node:http");
const { pipeline } = require("node:stream");
const { buffer } = require("node:stream/consumers");

/**
 * @typedef {{ method: string, headers: any, body?: any, signal: AbortSignal }} ForwardedOptions
 * @typedef {{ statusCode: number, headers: any, body: any }} ForwardedResponse
 * @typedef {(url: URL, options: ForwardedOptions) => Promise<ForwardedResponse>} Sender
 */

const CONNECT_ERROR_HEADER = "relay-connect-error";
/** The sender of each pending request, by its proxy credentials. @type {Map<unknown, Sender>} */
const senders = new Map();
const forwardingContext = new AsyncLocalStorage();
/** @type {any} */
let server;

/**
 * Returns the URL of a proxy that calls `sendRequest`, and a function that revokes the URL.
 * @param {Sender} sendRequest
 */
function addSender(sendRequest) {
  if (!server) {
    server = createServer(forwardRequest).unref();
    server._listen2("127.0.0.1", 0, 4); // `listen` would assign the port asynchronously.
  }
  const credentials = `relay:${randomUUID()}`;
  const header = `Basic ${btoa(credentials)}`;
  senders.set(header, sendRequest);
  return {
    proxyUrl: new URL(`forwarder://${credentials}@127.0.0.1:${server.address().port}`),
    revoke: () => void senders.delete(header),
  };
}

/**
 * @param {import("node:http").IncomingMessage} incoming
 * @param {import("node:http").ServerResponse} outgoing
 */
async function forwardRequest(incoming, outgoing) {
  const { host: _host, "proxy-authorization": credentials, ...headers } = incoming.headers;
  const sendRequest = senders.get(credentials);
  outgoing.shouldKeepAlive = outgoing.sendDate = false;
  if (!sendRequest) return void outgoing.writeHead(407).end();
  const controller = new AbortController();
  outgoing.once("close", () => outgoing.writableFinished || controller.abort());
  try {
    const body = await buffer(incoming);
    const { method = "GET", url = "" } = incoming;
    const options = { method, headers, signal: controller.signal, ...(body.length && { body }) };
    const response = await forwardingContext.run(true, sendRequest, new URL(url), options);
    const { connection: _, "transfer-encoding": _encoding, ...responseHeaders } = response.headers;
    outgoing.writeHead(response.statusCode, responseHeaders).flushHeaders();
    pipeline(response.body ?? [], outgoing, () => {});
  } catch (/** @type {any} */ error) {
    const { code = "ECONNRESET", message } = error?.cause ?? error ?? {};
    const header = `${encodeURIComponent(code)} ${encodeURIComponent(message)}`;
    if (outgoing.headersSent) outgoing.destroy();
    else outgoing.writeHead(502, { [CONNECT_ERROR_HEADER]: header }).end();
  }
}

/**
 * @param {typeof fetch} originalFetch
 * @param {any} dispatcher
 * @returns {Sender}
 */
function createFetchSender(originalFetch, dispatcher) {
  return async (url, options) => {
    const init = { ...options, dispatcher, redirect: /** @type {const} */ ("manual") };
    const response = await originalFetch(url, init);
    /** @type {any} */
    const headers = Object.fromEntries(response.headers);
    headers["set-cookie"] &&= response.headers.getSetCookie();
    // `fetch` has decompressed the body.
    if (headers["content-encoding"]) headers["content-encoding"] = headers["content-length"] = "";
    const entries = Object.entries(headers).filter(([, value]) => value);
    const { status: statusCode, body } = response;
    return { statusCode, headers: Object.fromEntries(entries), body };
  };
}

/**
 * @param {(...args: any[]) => import("node:http").ClientRequest} request
 * @param {any} requestOptions
 * @returns {Sender}
 */
function createHttpSender(request, requestOptions) {
  return ({ pathname, search }, { body, ...options }) =>
    new Promise((resolve, reject) => {
      // The gateway has replaced a `Host` header, from which TLS takes the server's name.
      const host = requestOptions.headers?.host ?? requestOptions.headers?.Host;
      const headers = { ...options.headers, ...(host && { host }) };
      request({ ...requestOptions, ...options, headers, path: pathname + search })
        .on("response", (response) => {
          const { statusCode = 0 } = response;
          resolve({ statusCode, headers: response.headers, body: response });
        })
        .on("error", reject)
        .end(body);
    });
}

/** Whether the current request is the gateway's, which must not be routed or reported again. */
function isForwarding() {
  return Boolean(forwardingContext.getStore());
}

module.exports = {
  CONNECT_ERROR_HEADER,
  addSender,
  createFetchSender,
  createHttpSender,
  isForwarding,
};

// Gives a Node.js program its original base URL variables, so that a mock of a provider's URL
// matches, and gives the programs that it starts the gateway's.
"use strict";

const childProcess = require("node:child_process");
const { existsSync } = require("node:fs");
const { resolve } = require("node:path");
const { getEnvironmentData, setEnvironmentData } = require("node:worker_threads");

/**
 * @typedef {object} ChildSettings
 * @property {string} url
 * @property {Record<string, [string | null, string]>} variables Original and gateway values.
 * @property {string[]} launcher The command that configures a coding agent, or an empty array.
 *
 * @typedef {Record<string, string | undefined>} Environment
 */

const RESTORED_NAMES_KEY = "relay.restoredVariables";
const CODEX_PATH = /[/\\]codex(?:\.exe)?$/;

/** @param {ChildSettings} settings */
function restoreVariables({ variables }) {
  // A worker's copy of the environment already has the original values.
  const names = new Set(/** @type {string[]} */ (getEnvironmentData(RESTORED_NAMES_KEY) ?? []));
  for (const [name, [originalValue, value]] of Object.entries(variables)) {
    if (process.env[name] !== value) continue;
    names.add(name);
    if (originalValue === null) delete process.env[name];
    else process.env[name] = originalValue;
  }
  setEnvironmentData(RESTORED_NAMES_KEY, [...names]);
}

/**
 * Copies the inherited properties too, as `fetch` and `spawn` do.
 * @param {any} object
 */
function copyProperties(object) {
  const entries = [];
  for (const name in object) entries.push([name, object[name]]);
  return Object.fromEntries(entries);
}

/**
 * Gives each unchanged base URL variable in `environment` the gateway's value, and returns it.
 * @param {ChildSettings} settings
 * @param {Environment} environment
 */
function addVariables({ variables }, environment) {
  for (const name of /** @type {string[]} */ (getEnvironmentData(RESTORED_NAMES_KEY))) {
    const [originalValue, value] = variables[name];
    const isInherited = originalValue !== null || environment.RELAY_GATEWAY;
    if (isInherited && (environment[name] ?? null) === originalValue) environment[name] = value;
  }
  return environment;
}

/**
 * Returns the launcher's command if `command` starts Codex by its path, which no shim covers.
 * @param {ChildSettings} settings
 * @param {string[]} command
 * @param {{ env: Environment, cwd?: unknown, shell?: unknown }} options
 */
function wrapAgent({ launcher, url }, command, { env, cwd, shell }) {
  const isCodex = CODEX_PATH.test(command[0]) && !shell;
  if (!isCodex || !launcher.length || !env.RELAY_PARENT) return undefined;
  const isConfigured = command.some((argument) => String(argument).includes(url));
  if (isConfigured || !existsSync(resolve(String(cwd ?? ""), command[0]))) return undefined;
  return [...launcher, ...command];
}

/**
 * Patches a synchronous function that takes a file, an optional array of arguments, and options.
 * @param {ChildSettings} settings
 * @param {any} api
 * @param {string} name
 */
function patchSpawn(settings, api, name) {
  const proxy = new Proxy(api[name], {
    apply(spawn, receiver, args) {
      const [file, ...rest] = args;
      const isValid = rest.every((item) => item === undefined || typeof item === "object");
      if (!isValid) return Reflect.apply(spawn, receiver, args);
      const options = { ...rest.find((item) => item && !Array.isArray(item)) };
      // `node-pty` treats `process.env` differently from a copy of it.
      const hasOwnEnvironment = options.env && options.env !== process.env;
      try {
        const env = hasOwnEnvironment ? copyProperties(options.env) : process.env;
        options.env = addVariables(settings, env);
        if (name === "execSync") return spawn(file, options);
        const command = [file, ...(rest.find(Array.isArray) ?? [])];
        const [program, ...programArguments] = wrapAgent(settings, command, options) ?? command;
        return Reflect.apply(spawn, receiver, [program, programArguments, options]);
      } finally {
        restoreVariables(settings);
      }
    },
  });
  Reflect.set(api, name, proxy);
}

/** @param {ChildSettings} settings */
function patchChildProcesses(settings) {
  restoreVariables(settings);
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    patchSpawn(settings, childProcess, name);
  }
  // Every asynchronous function of `node:child_process` calls this method.
  const prototype = /** @type {any} */ (childProcess.ChildProcess.prototype);
  prototype.spawn = new Proxy(prototype.spawn, {
    apply(spawn, child, [options]) {
      if (!options?.envPairs || !options.args) return Reflect.apply(spawn, child, [options]);
      const entries = options.envPairs.map((/** @type {string} */ pair) => pair.split(/=(.*)/s));
      const env = addVariables(settings, Object.fromEntries(entries));
      const envPairs = Object.entries(env).map((entry) => entry.join("="));
      const command = [options.file, ...options.args.slice(1)];
      const args = wrapAgent(settings, command, { env, cwd: options.cwd });
      const overrides = args ? { file: args[0], args } : {};
      return Reflect.apply(spawn, child, [{ ...options, envPairs, ...overrides }]);
    },
  });
  process.execve &&= new Proxy(process.execve, {
    apply(execve, _, [file, args = [], environment]) {
      const env = addVariables(settings, copyProperties(environment ?? process.env));
      const command = wrapAgent(settings, [file, ...args.slice(1)], { env });
      return execve(command?.[0] ?? file, command ?? args, env);
    },
  });
}

module.exports = { copyProperties, patchChildProcesses, patchSpawn };

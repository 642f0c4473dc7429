// The data source of `relay ui`, which reads a store through the server's API.

const POLL_INTERVAL_MS = 250;
const RETRY_INTERVAL_MS = 1000;
const DISCONNECTED_MESSAGE = "The server is not responding, so this page is no longer updated. Run relay ui again, and open the URL that it prints.";

/** @implements {DataSource} */
export class ServerSource {
  defaultSort = "start:desc";
  #token = new URLSearchParams(location.search).get("token");
  /** A run that was loading while the store changed may be outdated, so each load is checked once. */
  #hasUncheckedBundle = false;

  /** @param {string} path @param {object} parameters @param {RequestInit} options */
  async #sendRequest(path, parameters = {}, options = {}) {
    const entries = Object.entries(parameters).filter(([, value]) => value).map(([key, value]) => [key, String(value)]);
    const headers = { Authorization: `Bearer ${this.#token}`, "Content-Type": "application/json" };
    const response = await fetch(`/api/${path}?${new URLSearchParams(entries)}`, { ...options, headers }).catch((error) => {
      throw new Error(DISCONNECTED_MESSAGE, { cause: error });
    });
    if (!response.ok) throw new Error(await response.text());
    return response;
  }

  /** @param {string} path @param {object} parameters @param {RequestInit} options */
  async #fetchJson(path, parameters = {}, options = {}) {
    return (await this.#sendRequest(path, parameters, options)).json();
  }

  /** @type {DataSource["listRuns"]} */
  listRuns({ filter, sort }, offset, limit, timeout, signal) {
    return this.#fetchJson("runs", { filter, sort, offset, limit, timeout }, { signal });
  }

  /** @type {DataSource["computeStatistics"]} */
  computeStatistics(query, signal) {
    return this.#fetchJson("statistics", query, { signal });
  }

  /** @type {DataSource["findRuns"]} */
  findRuns({ filter, sort }, text, limit) {
    return this.#fetchJson("matches", { filter, sort, text, limit });
  }

  /** Returns `previous` itself if its runs have not changed. @param {RunRequest} request @param {Bundle} [previous] */
  async loadRuns(request, previous) {
    const fields = await this.#fetchJson("bundle", { ...request, digest: previous?.digest });
    if (previous && fields.digest === previous.digest) return previous;
    this.#hasUncheckedBundle ||= fields.runs.length > 0;
    return createBundle(fields, () => fields.texts);
  }

  /** @param {string} baseline @param {string} candidate @returns {Promise<ExperimentComparison>} */
  compareExperiments(baseline, candidate) {
    return this.#fetchJson("experiments", { baseline, candidate });
  }

  /** @param {NewScore} score */
  async addScore(score) {
    await this.#sendRequest("scores", {}, { method: "POST", body: JSON.stringify(score) });
  }

  /** Saves the run's ATOF log as a file. @param {string} run */
  async downloadRun(run) {
    const url = URL.createObjectURL(await (await this.#sendRequest("log", { run })).blob());
    Object.assign(el("a"), { href: url, download: `${run}.jsonl` }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60_000);
  }

  /**
   * Polls the store's version for as long as the page is open.
   * @param {(hasStoreChanged: boolean) => Promise<void>} refresh @param {(error: Error | null) => void} onStatus
   */
  async watchStore(refresh, onStatus) {
    for (let knownVersion; ;) {
      const startTime = performance.now();
      let interval = POLL_INTERVAL_MS;
      try {
        const version = await this.#fetchJson("version");
        if (version !== knownVersion || this.#hasUncheckedBundle) {
          this.#hasUncheckedBundle = false;
          await refresh(version !== knownVersion);
        }
        knownVersion = version;
        onStatus(null);
      } catch (error) {
        interval = RETRY_INTERVAL_MS;
        onStatus(/** @type {Error} */ (error));
      }
      // Waiting at least as long as the update took leaves the server idle for half of the time.
      await new Promise((resolve) => setTimeout(resolve, Math.max(interval, Math.min(performance.now() - startTime, 5000))));
    }
  }
}

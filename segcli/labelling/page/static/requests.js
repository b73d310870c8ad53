// Talks to the server. Edits wait in a queue, so the brush never does.

export async function call(action, values = {}) {
  const body = JSON.stringify(values);
  const keepalive = action === "stroke" && body.length < 30_000; // It then outlives a closed tab.
  const response = await fetch(action, { method: "POST", body, keepalive }).catch(() => null);
  if (response?.headers.get("Content-Type") === "image/*") return createImageBitmap(await response.blob());
  if (response?.ok) return response.json();
  const message = await response?.json().catch(() => null);
  const error = new Error(message ?? "segcli label does not answer. See its terminal, or start it again.");
  throw Object.assign(error, { final: response?.status === 400 });
}

// One run of `task` at a time. All calls during a run lead to one more.
export function coalesced(task, onError) {
  let running = null, again = false;
  const loop = async () => {
    do {
      again = false;
      await task().catch(onError);
    } while (again);
    running = null;
  };
  return () => ((again = true), (running ??= loop()));
}

export class Outbox {
  waiting = [];
  problem = "";

  // Each edit is also kept in the browser until it is saved, for the next tab on this folder.
  constructor(folder, onChange, onError) {
    Object.assign(this, { prefix: `${folder}\n`, onChange, onError });
    this.flush = coalesced(() => this.#send(), onError);
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(this.prefix));
    this.waiting = keys.sort().map((key) => ({ key, ...JSON.parse(localStorage[key]) }));
    setInterval(() => this.waiting.length && this.flush(), 1000);
    addEventListener("beforeunload", (event) => this.waiting.length && event.preventDefault());
  }

  add(action, values) {
    const key = this.prefix + (performance.timeOrigin + performance.now()).toFixed(3) + this.waiting.length;
    this.waiting.push({ key, action, values });
    this.flush();
    localStorage[key] = JSON.stringify({ action, values });
  }

  async #send() {
    while (this.waiting.length) {
      const { key, action, values } = this.waiting[0];
      try {
        await call(action, values);
      } catch (error) {
        this.problem = error.final ? "" : error.message;
        if (this.problem) return this.onChange();
        this.onError(error);
      }
      localStorage.removeItem(key);
      this.waiting.shift();
      this.problem = "";
      this.onChange();
    }
  }
}

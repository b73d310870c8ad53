// Talks to the server. Edits wait in a queue, so the brush never does.

export async function call(action, values = {}) {
  const body = JSON.stringify(values);
  const keepalive = action === "stroke" && body.length < 30_000; // It then outlives a closed tab.
  const response = await fetch(action, { method: "POST", body, keepalive }).catch(() => null);
  if (response?.headers.get("Content-Type") === "image/*") return createImageBitmap(await response.blob());
  if (response?.ok) return response.json();
  const message = await response?.json().catch(() => null);
  const error = new Error(message ?? "segcli label does not answer here. Start it again, and open the address that it prints.");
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

// Edits stay in the browser's storage until they are saved, so any tab on this folder can send them.
// The server applies each key once.
export class Outbox {
  problem = "";
  #count = 0;

  constructor(folder, onChange, onError) {
    Object.assign(this, { prefix: `${folder}\n`, onChange, onError });
    this.flush = coalesced(() => this.#send(), onError);
    setInterval(this.flush, 1000);
  }

  get waiting() {
    return Object.keys(localStorage).filter((key) => key.startsWith(this.prefix)).sort();
  }

  add(action, values) {
    const key = `${this.prefix}${Date.now()} ${String(this.#count++).padStart(9, "0")} ${crypto.randomUUID()}`;
    localStorage[key] = JSON.stringify({ action, values: { ...values, key } });
    this.flush();
  }

  async #send() {
    if (!this.waiting.length && !this.problem) return;
    for (let key; (key = this.waiting[0]); ) {
      const { action, values } = JSON.parse(localStorage[key]);
      try {
        await call(action, values);
      } catch (error) {
        this.problem = error.final ? "" : error.message;
        if (this.problem) return this.onChange();
        this.onError(error);
      }
      localStorage.removeItem(key);
    }
    this.problem = "";
    this.onChange();
  }
}

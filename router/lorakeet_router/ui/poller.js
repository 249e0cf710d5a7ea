const INTERVAL_MS = 2000;

/** Runs `task` again and again: never twice at once, and not while the tab is hidden. */
export class Poller {
  #task;
  #timer;
  #isRunning = false;
  #isOwed = false;
  #stopped = new AbortController();

  /** `task` returns whether to go on. */
  constructor(task) {
    this.#task = task;
    const { signal } = this.#stopped;
    document.addEventListener("visibilitychange", () => this.now(), { signal });
  }

  async now() {
    clearTimeout(this.#timer);
    if (document.hidden || this.#stopped.signal.aborted) return;
    this.#isOwed = this.#isRunning;
    if (this.#isRunning) return;
    this.#isRunning = true;
    let goesOn = true;
    try {
      goesOn = await this.#task();
    } finally {
      this.#isRunning = false;
      if (this.#isOwed) this.now();
      else if (goesOn) this.#timer = setTimeout(() => this.now(), INTERVAL_MS);
    }
  }

  stop() {
    this.#stopped.abort();
  }
}

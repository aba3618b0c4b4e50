// Asks the gateway for its state each second, and knows when what it has is no longer the present.

import { ask, Refused } from "./api.js";

const POLL_MS = 1000;
/** A frozen gateway gives no error, so an answer stops being the present at this age. */
const FRESH_MS = 3000;
/** What the charts span, in seconds. */
export const SPAN = 300;

export class Feed {
  /** @type {Live | undefined} The last answer. */
  live;
  /** @type {Point[]} The gateway's history, after that of any process before it. */
  past = [];
  /** When the last answer came, or else when the page was opened. */
  heardAt = Date.now();
  /** @type {Error | undefined} How the last poll failed, if it did. */
  failure;
  #onChange;
  #onLocked;

  /**
   * @param {() => void} onChange
   * @param {() => void} onLocked Called when the gateway wants a token. Polling then stops.
   */
  constructor(onChange, onLocked) {
    this.#onChange = onChange;
    this.#onLocked = onLocked;
  }

  get isStale() {
    return this.failure !== undefined || Date.now() - this.heardAt > FRESH_MS;
  }

  /** The time on the gateway's clock, which runs on while it is silent. */
  get now() {
    return (this.live?.present.at ?? 0) + (this.isStale ? (Date.now() - this.heardAt) / 1000 : 0);
  }

  async poll() {
    const watch = setInterval(() => this.isStale && this.#onChange(), POLL_MS / 2);
    try {
      this.#record(await ask("live"));
    } catch (error) {
      if (error instanceof Refused && error.status === 401) return this.#lock();
      this.failure = /** @type {Error} */ (error);
    } finally {
      clearInterval(watch);
    }
    setTimeout(() => this.poll(), POLL_MS);
    this.#onChange();
  }

  /** @param {Live} live */
  #record(live) {
    const first = live.past[0] ?? live.present;
    this.past = [...this.past.filter(({ at }) => at < first.at && at > live.present.at - SPAN), ...live.past];
    this.live = live;
    this.heardAt = Date.now();
    this.failure = undefined;
  }

  #lock() {
    this.live = undefined;
    this.failure = undefined;
    this.#onLocked();
  }
}

// Turns the gateway's running totals into rates and quantiles, and remembers those for the charts.

/** What the charts span, and what each of their points sums up, in seconds. */
const SPAN = 120;
export const WINDOW = 10;

/** @typedef {{at: number, reloads: number, pool: Pool, activity: Activity}} Sample */
/** @typedef {{rate: number, failures: number, predicted: number, reported: number}} Trend */
/** @typedef {Record<string, number>} Point */

/** @param {Target} target */
const key = (target) => `${target.rank} ${target.url}`;

/** One pool's. */
export class History {
  /** @type {Point[]} */
  points = [];
  /** @type {Sample[]} */
  #window = [];
  /** @type {Map<string, Totals>} */
  #totalsBefore = new Map();
  #seconds = 0;
  /** Whether the script has failed within the window. */
  isFailing = false;

  /** @param {Sample} now */
  add(now) {
    const last = this.#window.at(-1) ?? now;
    this.#window = [...this.#window.filter((sample) => sample === last || now.at - sample.at < WINDOW + 0.5), now];
    const then = this.#window[0];
    this.#seconds = now.at - then.at;
    this.#totalsBefore = new Map(then.pool.targets.map((target) => [key(target), target.totals]));
    this.isFailing = now.pool.script_errors > then.pool.script_errors;

    // Until there are two samples, figures are those since the gateway's start.
    /** @type {(name: "first_token" | "duration" | "queue_wait", part: number) => number} */
    const quantileOf = (name, part) => quantile(now.activity[name], then === now ? [] : then.activity[name], part);
    const { predicted, reported } = this.trend(now.pool.targets.filter((target) => !isFedByPrefill(target)));
    const shares = now.pool.targets.filter(({ state }) => state === "up").map((target) => target.live_share);
    this.points = this.points.filter((point) => now.at - point.at < SPAN);
    this.points.push({
      at: now.at,
      reloads: now.reloads - last.reloads,
      ended: (now.activity.ended - then.activity.ended) / this.#seconds,
      failed: (now.activity.failed - then.activity.failed) / this.#seconds,
      firstToken50: quantileOf("first_token", 0.5),
      firstToken95: quantileOf("first_token", 0.95),
      duration50: quantileOf("duration", 0.5),
      duration95: quantileOf("duration", 0.95),
      wait95: quantileOf("queue_wait", 0.95),
      held: now.pool.queued,
      liveMean: shares.reduce((sum, share) => sum + share, 0) / shares.length,
      waitingForRoom: now.pool.waiting_for_room,
      predicted,
      reported,
    });
  }

  /**
   * What some targets have done within the window.
   * @param {Target[]} targets
   * @returns {Trend}
   */
  trend(targets) {
    /** @param {keyof Totals} name */
    const growth = (name) =>
      targets.reduce((sum, target) => {
        const before = this.#seconds > 0 ? this.#totalsBefore.get(key(target))?.[name] : 0;
        return sum + Math.max(0, target.totals[name] - (before ?? 0));
      }, 0);
    return {
      rate: this.#seconds > 0 ? growth("requests") / this.#seconds : Number.NaN,
      failures: growth("failures"),
      // A script that does not ask the prefix index has no prediction.
      predicted: growth("predicted_cached_tokens") / growth("prompt_tokens") || Number.NaN,
      reported: growth("reported_cached_tokens") / growth("reported_tokens"),
    };
  }
}

/** @param {Target} target */
const isFedByPrefill = (target) => target.role === "decode";

/**
 * Estimated within its bucket, as Prometheus does.
 * @param {Buckets} now
 * @param {Buckets} before
 * @param {number} part
 */
function quantile(now, before, part) {
  const counts = now.map(([, count], at) => count - (before[at]?.[1] ?? 0));
  const wanted = part * counts[counts.length - 1];
  if (wanted <= 0) return Number.NaN;
  const at = counts.findIndex((count) => count >= wanted);
  const [low, below] = at === 0 ? [0, 0] : [now[at - 1][0], counts[at - 1]];
  return low + ((now[at][0] - low) * (wanted - below)) / (counts[at] - below);
}

// Figures as text. NaN stands for one that is not known.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const UNKNOWN = "–";

/** @type {(format: (value: number) => string) => (value: number | null) => string} */
const ifKnown = (format) => (value) => (value === null || !Number.isFinite(value) ? UNKNOWN : format(value));

export const exact = ifKnown((value) =>
  value.toLocaleString("en", { maximumFractionDigits: Math.abs(value) < 1000 ? 2 : 0 }),
);
export const count = ifKnown((value) => COMPACT.format(Math.round(10 * value) / 10));
export const rate = ifKnown((value) => (value < 100 ? value.toFixed(1) : count(value)));
/** @type {(part: number | null, digits?: number) => string} */
export const percent = (part, digits = 0) => ifKnown((known) => `${(100 * known).toFixed(digits)}%`)(part);
export const time = ifKnown((seconds) => {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds <= 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
});

/** @type {(number: number, noun: string) => string} */
export const several = (number, noun) => `${exact(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {string} url */
export const host = (url) => url.replace(/^http:\/\//, "");

/** @param {string} path */
export const basename = (path) => path.replace(/^.*\//, "");

/** @param {number} seconds Unix time. */
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

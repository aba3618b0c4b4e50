// Requests to the admin listener, with the token that this tab was given.

const PATIENCE_MS = 10_000;

export class Refused extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem("token") !== null;

/** @param {string} token What cannot go in a header is spoilt here, so that it is refused like any wrong token. */
export const setToken = (token) => sessionStorage.setItem("token", token.trim().replace(/[^!-~]/g, "?"));

/**
 * @param {string} path Relative, so that the page also works under a proxy's prefix.
 * @param {string} [body]
 */
export async function ask(path, body) {
  const headers = new Headers(hasToken() ? { authorization: `Bearer ${sessionStorage.getItem("token")}` } : {});
  const method = body === undefined ? "GET" : "POST";
  const [response, answer] = await fetch(path, { method, headers, body, signal: AbortSignal.timeout(PATIENCE_MS) })
    .then(async (response) => [response, await response.json()])
    .catch(() => Promise.reject(new Error("The gateway does not answer.")));
  if (!response.ok) throw new Refused(response.status, answer.error.message);
  return answer;
}

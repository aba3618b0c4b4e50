// The JSON of src/admin, as far as the page reads it.

interface Live {
  status: Status;
  troubles: Trouble[];
  drains: Drain[];
  past: Point[];
  present: Point;
  activity: Record<string, Activity>;
  excerpt: [number, string][];
}

interface Status {
  version: string;
  uptime_seconds: number;
  open_requests: number;
  reloads: { succeeded: number };
  pools: Pool[];
  models: { name: string; routes: Destination[]; fallbacks: Destination[] }[];
  tenants: { name: string; open_requests: number; max_concurrent: number | null; limits: Limit[] }[];
  unrouted_last_minute: Outcomes;
}

interface Trouble {
  severity: "critical" | "warning";
  pool: string | null;
  title: string;
  cause: string;
  mistake: Diagnostic | null;
}

interface Drain {
  url: string;
  is_safe: boolean;
  statement: string;
}

interface Point {
  at: number;
  reloads: number;
  pools: Record<string, Figures>;
}

/** One that is not known is null. */
type Figures = Record<string, number>;

interface Outcomes {
  limited_tenants: Record<string, number>;
  fallbacks: Record<string, number>;
  retries: number;
  resumes: number;
}

interface Destination {
  pool: string;
  model: string;
  share: number;
  ready: boolean;
}

interface Limit {
  name: string;
  limit: number;
  used: number;
}

interface Diagnostic {
  file: string;
  position: [line: number, column: number] | null;
  message: string;
}

interface Pool {
  name: string;
  ready: boolean;
  models: string[];
  policy: string;
  last_script_error: Diagnostic | null;
  last_minute: Outcomes;
  targets: Target[];
}

interface Target {
  url: string;
  rank: number;
  role: string;
  engine: string;
  labels: Record<string, string>;
  state: string;
  cause: string | null;
  inflight: number;
  outside: number;
  queued_tokens: number;
  kv_usage: number;
  live_share: number;
}

interface Activity {
  script: string;
  trends: Trend[];
  resumes: number;
  latest: Ended[];
  slowest: Ended[];
  sides: [current: Side, candidate: Side] | null;
}

interface Trend {
  rate: number;
  failures: number;
  predicted: number;
  reported: number;
}

interface Side {
  policy: string;
  share: number;
  requests: number;
  errors: number;
  prompt_tokens: number;
  cached_tokens: number;
  first_token: Latency;
  duration: Latency;
}

type Latency = Record<"mean" | "p50" | "p95", number | null>;

interface Ended {
  id: string;
  route: string;
  tenant: string | null;
  legs: { url: string; rank: number }[];
  attempts: number;
  resumes: number;
  fallback: string | null;
  tokens: number;
  predicted_cached_tokens: number | null;
  at: number;
  queued: number;
  first_token: number | null;
  duration: number;
  status: number;
  cause: string | null;
}

interface Story {
  story: string[];
  facts: object;
}

interface Explanation {
  steps: string[];
  pool: string;
  policy: string;
  tokens: number;
  refusal: string | null;
  legs: Leg[];
}

interface Leg {
  leg: string;
  verdict: string;
  script_error: string | null;
  targets: Candidate[];
}

interface Candidate {
  url: string;
  chosen: boolean;
  awaited?: boolean;
  ruled_out?: string | null;
  score: number | null;
  facts: Record<string, number>;
}

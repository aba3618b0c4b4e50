// The JSON of src/admin, as far as the page reads it.

interface Live {
  status: Status;
  activity: Record<string, Activity>;
  excerpt: [number, string][];
}

interface Status {
  version: string;
  uptime_seconds: number;
  stopping: boolean;
  open_requests: number;
  reloads: { succeeded: number; error: Diagnostic | null };
  needs_restart: boolean;
  pools: Pool[];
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
  script_errors: number;
  last_script_error: Diagnostic | null;
  queued: number;
  waiting_for_room: number;
  discovery_errors: string[];
  gateways: number | null;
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
  totals: Totals;
}

interface Totals {
  requests: number;
  failures: number;
  prompt_tokens: number;
  predicted_cached_tokens: number;
  reported_tokens: number;
  reported_cached_tokens: number;
}

type Buckets = [bound: number, count: number][];

interface Activity {
  script: string;
  ended: number;
  failed: number;
  first_token: Buckets;
  duration: Buckets;
  queue_wait: Buckets;
  decisions: Decision[];
}

interface Decision {
  id: string;
  route: string;
  tenant: string | null;
  /** Null for a target that has since been removed. */
  legs: ({ url: string; rank: number } | null)[];
  attempts: number;
  tokens: number;
  predicted_cached_tokens: number | null;
  at: number;
  queued: number;
  first_token: number | null;
  duration: number;
  status: number;
  cause: string | null;
}

interface Explanation {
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
  score: number | null;
  facts: Record<string, number>;
}

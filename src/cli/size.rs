use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use super::policy_spec::PolicySpec;
use super::simulation::{Inputs, OWN_POLICY};
use super::terminal::{inert, print, table};
use crate::clock::Seconds;
use crate::config::{Period, Role};
use crate::workbench::plot::{self, Curve};
use crate::workbench::sizing::{Counts, Finding, Goal, LEAST_REQUESTS, Sizing, Tier, Trial};

/// More kinds of worker than this are not listed one by one.
const MAX_KINDS: usize = 6;

#[derive(clap::Args)]
pub struct Options {
    /// The time within which 95% of first tokens must come, such as 2s or 500ms.
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    p95_first_token: Period,
    /// The same for an answer's mean time between tokens [default: none, or for decode workers about today's].
    #[arg(long, value_name = "TIME", value_parser = parse_period)]
    p95_per_token: Option<Period>,
    /// Plan for this many times the trace's users, each at the same pace.
    #[arg(long, visible_alias = "rate", value_name = "X", default_value_t = 1.0)]
    traffic: f64,
    /// The policy, with any parameters after a colon [default: each pool's own, or cache_aware].
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<PolicySpec>,
    /// Print a JSON line for each pool.
    #[arg(long)]
    json: bool,
    /// Draw latency against the number of workers.
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

fn parse_period(text: &str) -> Result<Period, String> {
    text.to_owned().try_into()
}

/// What was found for one pool.
struct Report<'a> {
    /// `None` for a fleet that flags describe.
    pool: Option<&'a str>,
    traffic: f64,
    sizing: Sizing<'a>,
    finding: Finding,
}

pub fn run(mut options: Options) -> Result<()> {
    let simulation = options.inputs.load()?;
    ensure!(simulation.sessions.is_none(), "sessions have no times of arrival; try them with `replay --agents`");
    simulation.check_traffic(options.traffic)?;
    simulation.notes.iter().for_each(|note| eprintln!("{}", inert(note)));
    let default = if simulation.is_own_fleet { OWN_POLICY } else { "cache_aware" };
    let spec = options.policy.unwrap_or(default.parse().expect("a name with no parameters"));
    let goal = Goal {
        first_token: options.p95_first_token.as_seconds(),
        per_token: options.p95_per_token.map(Period::as_seconds),
    };

    let spinner = ProgressBar::new_spinner();
    let on_trial = |counts: &Counts| spinner.set_message(format!("Trying {} workers", counts.iter().sum::<usize>()));
    let mut reports = Vec::new();
    for scenario in &simulation.scenarios {
        let (_, policy) = simulation.policy(&spec, &scenario.pool)?;
        let mut sizing = Sizing::new(scenario, policy, &simulation.config, options.traffic, goal, &on_trial);
        let finding = sizing.search();
        if let Some(error) = sizing.trials.values().find_map(|trial| trial.script_error.as_ref()) {
            bail!("{error}\nThe script failed, so no size can be trusted.");
        }
        let pool = simulation.is_own_fleet.then_some(scenario.pool.name.as_str());
        reports.push(Report { pool, traffic: options.traffic, sizing, finding });
    }
    spinner.finish_and_clear();

    if options.json {
        print(&Vec::from_iter(reports.iter().map(|report| report.json().to_string())).join("\n"))?;
    } else {
        let fleet = simulation.is_own_fleet.then(|| simulation.describe_fleet());
        let parts =
            fleet.into_iter().chain(reports.iter().filter_map(Report::table)).chain(reports.iter().map(Report::answer));
        print(&inert(&Vec::from_iter(parts).join("\n\n")))?;
    }
    let curves = Vec::from_iter(reports.iter().flat_map(Report::curves));
    if let Some(path) = options.plot.filter(|_| !curves.is_empty()) {
        std::fs::write(&path, plot::sizes(&curves)).with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(reports.iter().all(|report| report.needed().is_some()), "not every pool could be sized");
    Ok(())
}

impl Report<'_> {
    fn needed(&self) -> Option<&Counts> {
        if let Finding::Enough(counts) = &self.finding { Some(counts) } else { None }
    }

    fn subject(&self) -> String {
        self.pool.map_or("the fleet".into(), |name| format!("pool `{name}`"))
    }

    fn load(&self) -> String {
        if self.traffic == 1.0 { "this traffic".into() } else { format!("{} times this traffic", self.traffic) }
    }

    fn answer(&self) -> String {
        let Self { sizing, .. } = self;
        let (subject, load) = (self.subject(), self.load());
        let per_token = sizing.goal.per_token.map(|most| format!(" and a p95 time per token under {}", time(most)));
        let goal =
            format!("a p95 first token under {}{}", time(sizing.goal.first_token), per_token.unwrap_or_default());
        match &self.finding {
            Finding::Enough(counts) => {
                let trial = &sizing.trials[counts];
                let mut lines = vec![format!(
                    "At {load}, {subject} needs {} for {goal}. It has {}.",
                    self.fleet(counts),
                    self.fleet(&sizing.present())
                )];
                lines.extend(sizing.tiers.iter().zip(counts).filter_map(|(tier, count)| breakdown(tier, *count)));
                lines.push(format!(
                    "The simulated p95 is then {}, and {} in the worst tenth of the trace. That leaves no worker to spare.",
                    time(trial.first_token),
                    time(trial.worst_first_token)
                ));
                lines.join("\n")
            }
            Finding::Unreachable(counts) => {
                let trial = &sizing.trials[counts];
                let outcome = if trial.first_token.is_finite() {
                    format!(
                        "the p95 is {} to the first token and {} per token. That takes faster workers, shorter prompts or another policy",
                        time(trial.first_token),
                        time(trial.per_token)
                    )
                } else {
                    format!("{} requests are refused", trial.refused)
                };
                format!(
                    "At {load}, no number of workers gives {subject} {goal}.\nEven with {}, {outcome}.",
                    self.fleet(counts)
                )
            }
            Finding::TooFewRequests => format!(
                "The trace is too short to size {subject}: it has {} requests to go by, and a p95 needs {LEAST_REQUESTS}.",
                sizing.requests()
            ),
            Finding::TooBrief(needed) => format!(
                "The trace is too short to size {subject}: it lasts {}, in which a fleet that falls behind would not show. Record at least {}.",
                time(sizing.span),
                time(needed.ceil())
            ),
        }
    }

    /// Such as `3 decode workers and 1 prefill worker`.
    fn fleet(&self, counts: &Counts) -> String {
        let tier =
            |(tier, count): (&Tier, &usize)| format!("{count} {}{}", noun(tier), if *count == 1 { "" } else { "s" });
        Vec::from_iter(self.sizing.tiers.iter().zip(counts).map(tier)).join(" and ")
    }

    /// The trials to show for one tier. Until a size is found, all tiers grow together.
    fn trials(&self, tier: usize) -> Vec<(usize, &Trial)> {
        match self.needed() {
            Some(counts) => self.sizing.curve(counts, tier),
            None => self.sizing.trials.iter().map(|(counts, trial)| (counts[tier], trial)).collect(),
        }
    }

    fn table(&self) -> Option<String> {
        let sizing = &self.sizing;
        let mut columns = Vec::from_iter(sizing.tiers.iter().map(|tier| noun(tier) + "s"));
        columns.extend(["p95 first token", "p95 per token", "cache hits", "refused", "enough"].map(String::from));
        let is_near = |counts: &Counts| {
            self.needed().is_none_or(|needed| needed.iter().zip(counts).filter(|(a, b)| a != b).count() <= 1)
        };
        let row = |(counts, trial): (&Counts, &Trial)| {
            let mut row = Vec::from_iter(counts.iter().map(usize::to_string));
            row.extend([time(trial.first_token), time(trial.per_token), format!("{:.1}%", 100.0 * trial.hit_rate)]);
            row.extend([trial.refused.to_string(), if sizing.meets_goal(trial) { "yes" } else { "no" }.into()]);
            row
        };
        let rows = sizing.trials.iter().filter(|(counts, _)| is_near(counts)).map(row);
        let table = table(&Vec::from_iter(columns.iter().map(String::as_str)), 0..columns.len(), rows);
        (!sizing.trials.is_empty())
            .then(|| format!("Sizes tried for {}, at {}\n\n{table}", self.subject(), self.load()))
    }

    fn curves(&self) -> Vec<Curve> {
        let Goal { first_token, per_token } = self.sizing.goal;
        let mut curves = Vec::new();
        for (index, tier) in self.sizing.tiers.iter().enumerate().filter(|_| !self.sizing.trials.is_empty()) {
            let needed = self.needed().map(|counts| counts[index]);
            let amount = needed.map_or("no size found".into(), |count| {
                format!("{count} {}{}", noun(tier), if count == 1 { "" } else { "s" })
            });
            let pool = self.pool.map(|name| format!(" for pool {name}")).unwrap_or_default();
            let curve = |measure, goal, time: fn(&Trial) -> Seconds| Curve {
                title: format!("At {}: {amount}{pool}", self.load()),
                measure,
                workers: format!("Number of {}s", noun(tier)),
                goal,
                points: self.trials(index).into_iter().map(|(count, trial)| (count, time(trial))).collect(),
                present: tier.present(),
                needed,
            };
            if tier.role != Role::Decode || per_token.is_none() {
                curves.push(curve("p95 first token", first_token, |trial| trial.first_token));
            }
            if let Some(goal) = per_token.filter(|_| tier.role != Role::Prefill) {
                curves.push(curve("p95 time per token", goal, |trial| trial.per_token));
            }
        }
        curves
    }

    fn json(&self) -> Value {
        let sizing = &self.sizing;
        let by_role = |counts: &Counts| {
            Value::from_iter(sizing.tiers.iter().zip(counts).map(|(tier, count)| (tier.role.name(), *count)))
        };
        let trial = |(counts, trial): (&Counts, &Trial)| {
            json!({
                "workers": by_role(counts), "enough": sizing.meets_goal(trial), "ttft_p95": trial.first_token,
                "per_token_p95": trial.per_token, "hit_rate": trial.hit_rate, "errors": trial.refused,
            })
        };
        let finding = match self.finding {
            Finding::Enough(_) => "enough",
            Finding::Unreachable(_) => "unreachable",
            Finding::TooFewRequests | Finding::TooBrief(_) => "too_short",
        };
        json!({
            "pool": self.pool, "finding": finding, "answer": self.answer(), "needed": self.needed().map(by_role),
            "present": by_role(&sizing.present()), "trials": Value::from_iter(sizing.trials.iter().map(trial)),
        })
    }
}

fn noun(tier: &Tier) -> String {
    if tier.role == Role::Regular { "worker".into() } else { format!("{} worker", tier.role.name()) }
}

/// A sentence on the kinds and ranks among `count` workers, if there is anything to say.
fn breakdown(tier: &Tier, count: usize) -> Option<String> {
    let mut parts = Vec::from_iter(tier.breakdown(count).iter().map(|(count, kind)| format!("{count} {kind}")));
    if !tier.is_mixed() || parts.len() > MAX_KINDS {
        parts.clear();
    }
    let ranks: usize = tier.workers(count).map(|worker| worker.ranks()).sum();
    if ranks > count {
        parts.push(format!("{ranks} data-parallel ranks in all"));
    }
    (!parts.is_empty()).then(|| format!("The {}s are {}.", noun(tier), parts.join(", ")))
}

fn time(seconds: Seconds) -> String {
    match seconds {
        _ if seconds.is_nan() => "-".into(),
        _ if seconds.is_infinite() => "never".into(),
        ..1.0 => format!("{} ms", (seconds * 1e4).round() / 10.0),
        _ => format!("{} s", (seconds * 100.0).round() / 100.0),
    }
}

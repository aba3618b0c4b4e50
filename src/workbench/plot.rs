//! Plots as SVG: latency against load for each policy, and latency against the number of workers.

use std::collections::BTreeSet;

use super::figures::Figures;
use crate::clock::Seconds;

type Measure = (&'static str, fn(&Figures) -> Seconds);

const MEASURES: [Measure; 3] = [
    ("First token, mean", |run| run.ttft_mean),
    ("First token, p99", |run| run.ttft_p99),
    ("Whole answer, mean", |run| run.total_mean),
];
/// These stay apart for the colour-blind.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555"];
const PANEL: f64 = 330.0;
/// The plotting area within a panel.
const LEFT: f64 = 66.0;
const RIGHT: f64 = 308.0;
const TOP: f64 = 78.0;
const BOTTOM: f64 = 338.0;
const LINE_HEIGHT: f64 = 20.0;

/// A plot of sizes is this much wider than a panel, and each of its curves takes this much height.
const CURVE_RIGHT: f64 = 620.0;
const CURVE_HEIGHT: f64 = 400.0;

/// How a latency falls as one kind of worker is added.
pub struct Curve {
    pub title: String,
    /// What each axis shows.
    pub measure: &'static str,
    pub workers: String,
    pub goal: Seconds,
    /// In order of count.
    pub points: Vec<(usize, Seconds)>,
    pub present: usize,
    pub needed: Option<usize>,
}

/// Each pool's and policy's runs are together, in order of rate.
pub fn rates(runs: &[Figures]) -> String {
    let policies: Vec<_> = runs.chunk_by(|a, b| (&a.pool, &a.policy) == (&b.pool, &b.policy)).collect();
    let has_pools = runs.iter().any(|run| run.pool != runs[0].pool);
    let width = PANEL * MEASURES.len() as f64;
    let title = format!("Simulated latency of {} requests, on log scales", Figures::requests_in(runs));
    let mut parts =
        vec![heading(&title), text(width / 2.0, BOTTOM + 44.0, "middle", "Arrival rate, as a multiple of the trace's")];
    for (index, measure) in MEASURES.into_iter().enumerate() {
        parts.push(format!(r#"<g transform="translate({})">{}</g>"#, PANEL * index as f64, panel(&policies, measure)));
    }
    let mut y = BOTTOM + 52.0;
    for (index, runs) in policies.iter().enumerate() {
        y += LINE_HEIGHT;
        parts.push(line(index, &[(LEFT, y - 4.0, false), (LEFT + 28.0, y - 4.0, false)]));
        let pool = runs[0].pool.as_ref().filter(|_| has_pools).map(|pool| format!(" in pool {pool}"));
        parts.push(text(LEFT + 40.0, y, "start", &format!("{}{}", runs[0].policy, pool.unwrap_or_default())));
    }
    if runs.iter().any(|run| run.errors > 0) {
        y += LINE_HEIGHT;
        parts.push(text(LEFT, y, "start", "A hollow point leaves out requests that were refused."));
    }
    document(width, y + 16.0, &parts)
}

/// The curves lie one below the other.
pub fn sizes(curves: &[Curve]) -> String {
    let place = |(index, curve)| {
        format!(r#"<g transform="translate(0 {})">{}</g>"#, CURVE_HEIGHT * index as f64, size_panel(curve))
    };
    document(
        CURVE_RIGHT + 40.0,
        CURVE_HEIGHT * curves.len() as f64,
        &Vec::from_iter(curves.iter().enumerate().map(place)),
    )
}

fn size_panel(curve: &Curve) -> String {
    let finite = || curve.points.iter().filter(|(_, time)| time.is_finite());
    let axis = TimeAxis::around(finite().map(|(_, time)| *time).chain([curve.goal]));
    let counts = BTreeSet::from_iter(curve.points.iter().map(|(count, _)| *count).chain([curve.present]));
    let (fewest, most) =
        (counts.first().map_or(0.0, |count| *count as f64), counts.last().map_or(1.0, |count| *count as f64));
    let margin = 0.5_f64.max((most - fewest) / 20.0);
    let x =
        |count: usize| LEFT + (CURVE_RIGHT - LEFT) * (count as f64 - fewest + margin) / (most - fewest + 2.0 * margin);

    let subtitle = format!("{}, simulated, on a log scale", curve.measure);
    let mut parts = vec![heading(&curve.title), text(16.0, 48.0, "start", &subtitle), axis.grid(CURVE_RIGHT)];
    parts.push(marks(counts.iter().map(|count| (x(*count), count.to_string()))));
    parts.push(text((LEFT + CURVE_RIGHT) / 2.0, BOTTOM + 44.0, "middle", &curve.workers));
    let goal = axis.y(curve.goal);
    parts
        .push(format!(r#"<path d="M{LEFT} {goal:.1}H{CURVE_RIGHT}" stroke="{}" stroke-dasharray="6 4"/>"#, COLOURS[1]));
    parts.push(text(CURVE_RIGHT + 4.0, goal + 4.0, "start", "goal"));
    let upright = |count, colour| format!(r#"<path d="M{:.1} {TOP}V{BOTTOM}" stroke="{colour}"/>"#, x(count));
    parts.extend([upright(curve.present, "#999"), text(x(curve.present) + 4.0, BOTTOM - 6.0, "start", "now")]);
    if let Some(needed) = curve.needed {
        parts.extend([upright(needed, COLOURS[2]), text(x(needed), TOP - 6.0, "middle", "needed")]);
    }
    // A size that refuses so many requests that it has no percentile is a hollow point at the top.
    let point = |(count, time): &(usize, Seconds)| {
        (x(*count), if time.is_finite() { axis.y(*time) } else { TOP }, !time.is_finite())
    };
    parts.push(line(0, &Vec::from_iter(curve.points.iter().map(point))));
    if finite().count() < curve.points.len() {
        parts.push(text(CURVE_RIGHT, 48.0, "end", "Hollow: over 5% refused"));
    }
    parts.join("\n")
}

fn document(width: f64, height: f64, parts: &[String]) -> String {
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"
font-family="sans-serif" font-size="13" fill="#222">
<rect width="100%" height="100%" fill="white"/>
{}
</svg>
"##,
        parts.join("\n")
    )
}

fn panel(policies: &[&[Figures]], (title, time): Measure) -> String {
    let axis = TimeAxis::around(policies.iter().copied().flatten().map(time));
    let top_rate = policies[0][policies[0].len() - 1].rate;
    let x = |rate: f64| LEFT + (RIGHT - LEFT) * rate / top_rate;

    let mut parts = vec![text((LEFT + RIGHT) / 2.0, TOP - 16.0, "middle", title), axis.grid(RIGHT)];
    let rates = [0.0].into_iter().chain(policies[0].iter().map(|run| run.rate));
    parts.push(marks(rates.map(|rate| (x(rate), rate.to_string()))));
    for (index, runs) in policies.iter().enumerate() {
        let answered = runs.iter().filter(|run| time(run).is_finite());
        parts.push(line(index, &Vec::from_iter(answered.map(|run| (x(run.rate), axis.y(time(run)), run.errors > 0)))));
    }
    parts.join("\n")
}

/// A logarithmic axis, by its ticks.
struct TimeAxis(Vec<Seconds>);

impl TimeAxis {
    /// At least two round times that enclose `times`: 1, 2 and 5 in each decade, or just the decades of a wide range.
    fn around(times: impl Iterator<Item = Seconds>) -> Self {
        let (least, most) = times.fold((f64::NAN, f64::NAN), |(least, most), time| (time.min(least), time.max(most)));
        let steps: &[f64] = if most / least > 500.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let round = (0..15).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power) / 1e3));
        let round = Vec::from_iter(round);
        let first = round.iter().rposition(|tick| *tick < least).unwrap_or(0);
        let last = round.iter().position(|tick| *tick > most).unwrap_or(first + 1);
        Self(round[first..=last].into())
    }

    fn y(&self, time: Seconds) -> f64 {
        let (low, high) = (self.0[0], self.0[self.0.len() - 1]);
        BOTTOM - (BOTTOM - TOP) * (time.max(low) / low).ln() / (high / low).ln()
    }

    fn grid(&self, right: f64) -> String {
        let rule = |tick: &Seconds| {
            let y = self.y(*tick);
            format!(
                r##"<path d="M{LEFT} {y:.1}H{right}" stroke="#e2e2e2"/>{}"##,
                text(LEFT - 8.0, y + 4.0, "end", &format!("{tick} s"))
            )
        };
        self.0.iter().map(rule).collect()
    }
}

/// Marks the horizontal axis from left to right, and labels each mark that has room.
fn marks(labels: impl Iterator<Item = (f64, String)>) -> String {
    let mut drawn = String::new();
    let mut free_from = 0.0;
    for (x, label) in labels {
        let half_width = 4.5 * label.len() as f64;
        drawn += &format!(r##"<path d="M{x:.1} {BOTTOM}v5" stroke="#999"/>"##);
        if x - half_width > free_from {
            drawn += &text(x, BOTTOM + 20.0, "middle", &label);
            free_from = x + half_width;
        }
    }
    drawn
}

fn heading(words: &str) -> String {
    format!(r#"<g font-size="16" font-weight="bold">{}</g>"#, text(16.0, 28.0, "start", words))
}

/// Each point says whether it is hollow. Once the colours run out, lines are dashed.
fn line(policy: usize, points: &[(f64, f64, bool)]) -> String {
    let (colour, gap) = (COLOURS[policy % COLOURS.len()], 3 * (policy / COLOURS.len()));
    let path: String = points.iter().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
    let dot = |(x, y, is_hollow): &(f64, f64, bool)| {
        format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{}"/>"#, if *is_hollow { "white" } else { colour })
    };
    format!(
        r#"<g stroke="{colour}" stroke-width="2"><polyline points="{path}" fill="none" stroke-dasharray="5 {gap}"/>{}</g>"#,
        String::from_iter(points.iter().map(dot))
    )
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(char::is_control, " ");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

//! Latency against load, as an SVG: a panel for each measure, with a line for each policy.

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

/// Each policy's runs are together, in order of rate.
pub fn svg(runs: &[Figures]) -> String {
    let policies: Vec<_> = runs.chunk_by(|a, b| a.policy == b.policy).collect();
    let width = PANEL * MEASURES.len() as f64;
    let title = format!("Simulated latency of {} requests, on log scales", runs[0].requests);
    let mut parts = vec![
        format!(r#"<g font-size="16" font-weight="bold">{}</g>"#, text(16.0, 28.0, "start", &title)),
        text(width / 2.0, BOTTOM + 44.0, "middle", "Arrival rate, as a multiple of the trace's"),
    ];
    for (index, measure) in MEASURES.into_iter().enumerate() {
        parts.push(format!(r#"<g transform="translate({})">{}</g>"#, PANEL * index as f64, panel(&policies, measure)));
    }
    let mut y = BOTTOM + 52.0;
    for (index, runs) in policies.iter().enumerate() {
        y += LINE_HEIGHT;
        parts.push(line(index, &[(LEFT, y - 4.0, false), (LEFT + 28.0, y - 4.0, false)]));
        parts.push(text(LEFT + 40.0, y, "start", &runs[0].policy));
    }
    if runs.iter().any(|run| run.errors > 0) {
        y += LINE_HEIGHT;
        parts.push(text(LEFT, y, "start", "A hollow point leaves out requests that were refused."));
    }
    let height = y + 16.0;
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
    let ticks = ticks(policies.iter().copied().flatten().map(time));
    let (low, high, top_rate) = (ticks[0], ticks[ticks.len() - 1], policies[0][policies[0].len() - 1].rate);
    let x = |rate: f64| LEFT + (RIGHT - LEFT) * rate / top_rate;
    let y = |time: Seconds| BOTTOM - (BOTTOM - TOP) * (time / low).ln() / (high / low).ln();

    let mut parts = vec![text((LEFT + RIGHT) / 2.0, TOP - 16.0, "middle", title)];
    for tick in &ticks {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#e2e2e2"/>"##, y(*tick)));
        parts.push(text(LEFT - 8.0, y(*tick) + 4.0, "end", &format!("{tick} s")));
    }
    let mut free_from = 0.0;
    for rate in [0.0].into_iter().chain(policies[0].iter().map(|run| run.rate)) {
        let label = rate.to_string();
        let half_width = 4.5 * label.len() as f64;
        parts.push(format!(r##"<path d="M{:.1} {BOTTOM}v5" stroke="#999"/>"##, x(rate)));
        if x(rate) - half_width > free_from {
            parts.push(text(x(rate), BOTTOM + 20.0, "middle", &label));
            free_from = x(rate) + half_width;
        }
    }
    for (index, runs) in policies.iter().enumerate() {
        let answered = runs.iter().filter(|run| time(run).is_finite());
        parts.push(line(index, &Vec::from_iter(answered.map(|run| (x(run.rate), y(time(run)), run.errors > 0)))));
    }
    parts.join("\n")
}

/// At least two round times that enclose `times`: 1, 2 and 5 in each decade, or just the decades of a wide range.
fn ticks(times: impl Iterator<Item = Seconds>) -> Vec<Seconds> {
    let (least, most) = times.fold((f64::NAN, f64::NAN), |(least, most), time| (time.min(least), time.max(most)));
    let steps: &[f64] = if most / least > 500.0 { &[1.0] } else { &[1.0, 2.0, 5.0] };
    let round = (0..15).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power) / 1e3));
    let round = Vec::from_iter(round);
    let first = round.iter().rposition(|tick| *tick < least).unwrap_or(0);
    let last = round.iter().position(|tick| *tick > most).unwrap_or(first + 1);
    round[first..=last].into()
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

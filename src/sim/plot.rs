//! Time to first token against load, as an SVG: a solid line for each policy's mean, and a dashed one for its p99.

use super::replay::Figures;

const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555"];
/// The plotting area.
const LEFT: f64 = 70.0;
const RIGHT: f64 = 690.0;
const TOP: f64 = 45.0;
const BOTTOM: f64 = 365.0;

/// Each policy's runs are together, in order of rate.
pub fn svg(runs: &[Figures]) -> String {
    let times = runs.iter().flat_map(|run| [run.ttft_mean, run.ttft_p99]).filter(|time| time.is_normal());
    let low = times.clone().reduce(f64::min).unwrap_or(1.0).log10().floor();
    let high = times.reduce(f64::max).unwrap_or(1.0).log10().ceil().max(low + 1.0);
    let top_rate = runs.iter().map(|run| run.rate).fold(0.0, f64::max);
    let x = |rate: f64| LEFT + (RIGHT - LEFT) * rate / top_rate;
    let y = |time: f64| BOTTOM - (BOTTOM - TOP) * (time.log10() - low) / (high - low);
    let policies: Vec<_> = runs.chunk_by(|a, b| a.policy == b.policy).collect();

    let mut parts = vec![
        text(LEFT, 24.0, "start", "Simulated time to first token: mean (solid) and p99 (dashed)"),
        text((LEFT + RIGHT) / 2.0, BOTTOM + 42.0, "middle", "arrival rate, as a multiple of the trace's"),
    ];
    for decade in (low as i32..=high as i32).map(|power| 10f64.powi(power)) {
        parts.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(decade)));
        parts.push(text(LEFT - 8.0, y(decade) + 4.0, "end", &format!("{decade} s")));
    }
    for run in policies.first().copied().unwrap_or_default() {
        parts.push(text(x(run.rate), BOTTOM + 20.0, "middle", &run.rate.to_string()));
    }
    let mut legend = BOTTOM + 50.0;
    for (runs, colour) in policies.iter().zip(COLOURS.iter().cycle()) {
        let line = |time: fn(&Figures) -> f64, dashes| {
            let points = runs.iter().filter(|run| time(run).is_normal());
            let points: String = points.map(|run| format!("{:.1},{:.1} ", x(run.rate), y(time(run)))).collect();
            format!(
                r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
            )
        };
        legend += 20.0;
        parts.extend([line(|run| run.ttft_mean, "none"), line(|run| run.ttft_p99, "5 4")]);
        parts.push(format!(r#"<path d="M{LEFT} {}h24" stroke="{colour}" stroke-width="3"/>"#, legend - 4.0));
        parts.push(text(LEFT + 32.0, legend, "start", &runs[0].policy));
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"720\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        legend + 16.0,
        parts.join("\n")
    )
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

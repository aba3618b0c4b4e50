//! Fits `first token = delay + tokens / rate` to the latest answers.
//!
//! The fit is of time against work, never of throughput, so traffic that we hold back cannot lower it. It is made of
//! medians, so outliers do not move it. Where more work has not clearly taken longer, it names no rate at all.

use serde::{Deserialize, Serialize};

use crate::clock::Seconds;

const KEPT: usize = 64;
const ENOUGH: usize = 24;
const REFIT_EVERY: usize = 8;
/// Standard deviations by which the larger jobs must have been slower than the smaller.
const CONFIDENCE: f64 = 3.0;
/// Delivery is measured over this many answers in a row.
const DELIVERY_SPAN: usize = 16;
const PROBE_GAIN: f64 = 1.25;

/// The delay is that of the answers in this quickest part, which have not queued.
const QUICK_QUANTILE: f64 = 0.25;
/// Slopes that differ by more than this factor were lengthened by something other than work, and the gentler are believed.
const SLOPE_SPREAD: f64 = 1.2;

/// One first token.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    pub sent: Seconds,
    pub latency: Seconds,
    /// The request's own prefill.
    pub work: f32,
    /// Its own prefill, and all that was ahead of it.
    pub tokens: f32,
}

#[derive(Clone, Copy, Default)]
pub struct Fit {
    /// Prompt tokens a second, if latency has grown with work.
    pub rate: Option<f64>,
    /// A little more than it has ever delivered, so that an engine with more to give gets to show it.
    pub probe_rate: f64,
    /// The latency that prefill does not explain, as the quicker answers had it.
    pub delay: Seconds,
}

#[derive(Default)]
pub struct Curve {
    /// A ring.
    samples: Vec<Sample>,
    seen: usize,
    fit: Option<Fit>,
}

impl Curve {
    /// `None` until there are enough samples.
    pub fn fit(&self) -> Option<Fit> {
        self.fit
    }

    /// Oldest first.
    pub fn samples(&self) -> Vec<Sample> {
        let (newer, older) = self.samples.split_at(self.seen % KEPT);
        [older, newer].concat()
    }

    pub fn cap_delay(&mut self, most: Seconds) {
        if let Some(fit) = &mut self.fit {
            fit.delay = fit.delay.min(most);
        }
    }

    /// The samples come from this many engines, which work side by side.
    pub fn add(&mut self, sample: Sample, engines: usize) {
        match self.samples.get_mut(self.seen % KEPT) {
            Some(oldest) => *oldest = sample,
            None => self.samples.push(sample),
        }
        self.seen += 1;
        if self.seen >= ENOUGH && self.seen.is_multiple_of(REFIT_EVERY) {
            self.fit = Some(fit(self.samples.clone(), engines));
        }
    }
}

fn fit(mut samples: Vec<Sample>, engines: usize) -> Fit {
    let probe_rate = PROBE_GAIN * best_delivery(&mut samples) / engines as f64;
    let rate = slope_rate(&mut samples).filter(|_| probe_rate.is_finite());
    samples.sort_by(|a, b| a.sent.total_cmp(&b.sent));

    // An engine of that rate and no delay would have finished each job at `done`.
    let mut done = Seconds::NEG_INFINITY;
    let unexplained = |sample: &Sample| {
        let start = if engines == 1 { done.max(sample.sent) } else { sample.sent };
        done = start + rate.map_or(0.0, |rate| f64::from(sample.work) / rate.max(probe_rate));
        (sample.sent + sample.latency - done).max(0.0)
    };
    let mut delays = Vec::from_iter(samples.iter().map(unexplained));
    Fit { rate, probe_rate, delay: quantile(&mut delays, QUICK_QUANTILE) }
}

/// The median slope from the middle of the third with the least work to each of the third with the most.
fn slope_rate(samples: &mut [Sample]) -> Option<f64> {
    let third = samples.len() / 3;
    let (small, _, rest) = samples.select_nth_unstable_by(third, |a, b| a.tokens.total_cmp(&b.tokens));
    let start = rest.len() - third;
    rest.select_nth_unstable_by(start, |a, b| a.tokens.total_cmp(&b.tokens));
    let large = &rest[start..];

    // Mann and Whitney's test: by chance alone, the larger job is the slower in half of the pairs.
    let slower: usize = large.iter().map(|a| small.iter().filter(|b| a.latency > b.latency).count()).sum();
    let pairs = (third * third) as f64;
    let deviation = (pairs * (2 * third + 1) as f64 / 12.0).sqrt();
    if slower as f64 - pairs / 2.0 < CONFIDENCE * deviation {
        return None;
    }
    let tokens = quantile(&mut Vec::from_iter(small.iter().map(|sample| sample.tokens.into())), 0.5);
    let latency = quantile(&mut Vec::from_iter(small.iter().map(|sample| sample.latency)), 0.5);
    let slope = |sample: &Sample| (sample.latency - latency) / (f64::from(sample.tokens) - tokens);
    let slopes = &mut Vec::from_iter(large.iter().map(slope));
    let rate = 1.0 / quantile(slopes, 0.5).min(SLOPE_SPREAD * quantile(slopes, 0.25));
    (rate.is_normal() && rate > 0.0).then_some(rate)
}

/// The most tokens a second that were answered over any run of the samples.
fn best_delivery(samples: &mut [Sample]) -> f64 {
    let answered = |sample: &Sample| sample.sent + sample.latency;
    samples.sort_by(|a, b| answered(a).total_cmp(&answered(b)));
    let delivery = |run: &[Sample]| {
        let tokens: f32 = run[1..].iter().map(|sample| sample.work).sum();
        f64::from(tokens) / (answered(&run[run.len() - 1]) - answered(&run[0]))
    };
    let runs = samples.windows(DELIVERY_SPAN).step_by(DELIVERY_SPAN / 4).chain([&*samples]);
    runs.map(delivery).fold(0.0, f64::max)
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    *values.select_nth_unstable_by((share * values.len() as f64) as usize, f64::total_cmp).1
}

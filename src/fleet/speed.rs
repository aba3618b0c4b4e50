//! Learns how many prompt tokens a second a target prefills.

use crate::clock::Seconds;

/// Until something is learned: a mid-sized model on one recent GPU.
pub const ASSUMED_RATE: f64 = 10_000.0;
/// Old samples fade over this many tokens, or a few hundred requests.
const MEMORY_TOKENS: f64 = 400_000.0;
const KEPT_PER_SAMPLE: f64 = 0.997;
const ENOUGH_TOKENS: f64 = 2_000.0;

#[derive(Default)]
pub struct Speed {
    /// Tokens and seconds between first tokens.
    seen: (f64, Seconds),
    whole: Fit,
    rate: Option<f64>,
}

/// Least squares for `seconds = prefill / rate + output * step`, which is all that a whole answer reveals.
#[derive(Default)]
struct Fit {
    prefill_squared: f64,
    output_squared: f64,
    prefill_by_output: f64,
    prefill_by_seconds: f64,
    output_by_seconds: f64,
    samples: u32,
}

impl Speed {
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }

    pub fn saw_prefill(&mut self, tokens: f64, seconds: Seconds) {
        let kept = KEPT_PER_SAMPLE / (1.0 + tokens / MEMORY_TOKENS);
        self.seen = (self.seen.0 * kept + tokens, self.seen.1 * kept + seconds);
        self.update();
    }

    /// A whole answer took `seconds`, during which the target prefilled `prefill` tokens for anyone.
    pub fn saw_answer(&mut self, prefill: f64, output: f64, seconds: Seconds) {
        // A long generation says least about prefill, and would otherwise outweigh all the rest.
        let weight = 1.0 / (output + 16.0).powi(2);
        let fit = &mut self.whole;
        for (sum, term) in [
            (&mut fit.prefill_squared, prefill * prefill),
            (&mut fit.output_squared, output * output),
            (&mut fit.prefill_by_output, prefill * output),
            (&mut fit.prefill_by_seconds, prefill * seconds),
            (&mut fit.output_by_seconds, output * seconds),
        ] {
            *sum = *sum * KEPT_PER_SAMPLE + term * weight;
        }
        fit.samples = fit.samples.saturating_add(1);
        self.seen = (self.seen.0 * KEPT_PER_SAMPLE, self.seen.1 * KEPT_PER_SAMPLE);
        self.update();
    }

    fn update(&mut self) {
        let seen = (self.seen.0 >= ENOUGH_TOKENS).then(|| self.seen.0 / self.seen.1);
        self.rate = seen.or_else(|| self.whole.rate()).filter(|rate| rate.is_normal() && *rate > 0.0).or(self.rate);
    }
}

impl Fit {
    fn rate(&self) -> Option<f64> {
        // The rate if decoding took no time, which the true one cannot be below.
        let at_least = self.prefill_squared / self.prefill_by_seconds;
        let spread = self.prefill_squared * self.output_squared - self.prefill_by_output.powi(2);
        if self.samples < 8 || spread <= 0.01 * self.prefill_squared * self.output_squared {
            return Some(at_least).filter(|rate| *rate > ASSUMED_RATE);
        }
        let per_token =
            (self.prefill_by_seconds * self.output_squared - self.output_by_seconds * self.prefill_by_output) / spread;
        (per_token > 0.0).then(|| at_least.max(1.0 / per_token))
    }
}

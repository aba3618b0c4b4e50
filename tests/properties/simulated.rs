//! What the default policy gets from simulated fleets in closed loops.

use std::num::NonZeroU16;

use shunter::config::{Config, Files, Source};
use shunter::policy::Policy;
use shunter::request::{Block, Prompt, mix};
use shunter::workbench::{Arrival, Figures, Hardware, Layout, Workload, replay};

fn layout(hardware: Hardware, reported_kv_tokens: Option<u64>) -> Layout {
    let one = NonZeroU16::MIN;
    Layout { workers: one.saturating_add(1), dp: one, prefill: 0, slow: 0, slow_by: one, reported_kv_tokens, hardware }
}

fn run(policy: &str, workload: Workload, layout: &Layout, config: &Config) -> Figures {
    let policy = Policy::load(policy, &Default::default(), &mut Files::default()).unwrap();
    replay::run(workload, &layout.pool(), policy.into(), config, |_| {})
}

fn prompt(session: usize, tokens: u32) -> Prompt {
    let block = |count: u32| Block { hash: mix((session as u64) << 32 | u64::from(count)), end: 1024 * count };
    Prompt { tokens, blocks: (1..=tokens / 1024).map(block).collect() }
}

/// Sessions of 40 turns, whose contexts start between 30,000 and 70,000 tokens and grow.
fn agent_turn(session: usize, index: usize) -> Option<Arrival> {
    let pause = (mix((session * 100 + index) as u64) % 20) as f64;
    let tokens = 30_000 + (mix(session as u64) % 40_000) as u32 + 1000 * index as u32;
    (index < 40).then(|| Arrival::new(pause, prompt(session, tokens), 100))
}

#[test]
fn agents_that_outgrow_the_caches_get_thrice_the_turns_whatever_the_engines_report() {
    let hardware = Hardware { kv_tokens: 1_000_000, ..Hardware::USUAL };
    let play = |policy, stream, reported, pause_scale: f64| {
        let turn = &|session, index| {
            agent_turn(session, index).map(|turn| Arrival { stream, at: pause_scale * turn.at, ..turn })
        };
        let workload = Workload::Closed { clients: 50, seconds: 1600.0, turn };
        run(policy, workload, &layout(hardware, reported), &Config::default())
    };
    let plain = play("least_loaded", true, None, 1.0).answers_per_s;
    for case in [(false, None, 1.0), (true, Some(400_000), 1.0), (true, Some(2_000_000), 1.0), (true, None, 0.0)] {
        let Figures { answers_per_s, ttft_max, errors, .. } = play("cache_aware", case.0, case.1, case.2);
        assert!(answers_per_s > 3.0 * plain && ttft_max < 360.0, "{case:?}: {answers_per_s} {plain} {ttft_max}");
        assert_eq!(errors, 0);
    }
}

#[test]
fn a_few_agents_on_a_slow_engine_are_soon_protected_whether_or_not_they_stream() {
    let layout = Layout {
        workers: NonZeroU16::MIN,
        ..layout(Hardware { kv_tokens: 270_000, prefill_per_s: 2000, ..Hardware::USUAL }, None)
    };
    for stream in [true, false] {
        let turn = &|session, index| agent_turn(session, index).map(|turn| Arrival { stream, ..turn });
        // Round robin gets through fewer than a hundred turns in this time.
        let workload = Workload::Closed { clients: 8, seconds: 2400.0, turn };
        let [ours, plain] = ["cache_aware", "round_robin"].map(|name| run(name, workload, &layout, &Config::default()));
        assert!(ours.answers_per_s > 2.0 * plain.answers_per_s, "{} {}", ours.answers_per_s, plain.answers_per_s);
    }
}

#[test]
fn prompts_that_never_come_back_are_not_kept_out_however_full_the_caches_are() {
    let turn = &|session, index| agent_turn(session, index).filter(|_| index == 0);
    let workload = Workload::Closed { clients: 10, seconds: 1600.0, turn };
    let layout = layout(Hardware { kv_tokens: 300_000, ..Hardware::USUAL }, None);
    let [ours, plain] = ["cache_aware", "least_loaded"].map(|name| run(name, workload, &layout, &Config::default()));
    assert!(ours.answers_per_s > 0.97 * plain.answers_per_s && ours.ttft_max < 60.0, "{}", ours.ttft_max);
}

#[test]
fn a_full_fleet_is_divided_by_share() {
    let text = "[tenants]\na.keys = 'a'\nb = { keys = 'b', share = 2 }\nc = { keys = 'c', share = 3 }".into();
    let config: Config = Source { name: "config".into(), text }.parse().unwrap();
    // One tenant has most of the clients, and each has prompts of its own size.
    let turn = &|client: usize, index: usize| {
        let (tenant, tokens) = [("b", 1000), ("c", 6000)].get(client % 5).copied().unwrap_or(("a", 3000));
        let tokens = tokens / 2 + (mix((client << 16 | index) as u64) % u64::from(tokens)) as u32;
        Some(Arrival { tenant: Some(tenant.into()), ..Arrival::new(0.0, prompt(client << 16 | index, tokens), 20) })
    };
    let workload = Workload::Closed { clients: 400, seconds: 160.0, turn };
    let served = run("cache_aware", workload, &layout(Hardware::USUAL, None), &config).tokens_by_tenant;
    let total: u64 = served.values().sum();
    for (tenant, share) in [("a", 1.0), ("b", 2.0), ("c", 3.0)] {
        assert!((served[tenant] as f64 / total as f64 - share / 6.0).abs() < 0.03, "{served:?}");
    }
}

//! Tenants' limits, against a plain list of what was admitted.

use std::num::NonZeroU64;

use fastrand::Rng;
use shunter::quota::{Allowance, Cost, Ledger, Limit, Millis, Reservation};

use crate::for_seeds;

const MINUTE: Millis = 60_000;
const DAY: Millis = 86_400_000;

struct Admitted {
    at: Millis,
    /// What it will turn out to have used, which is within its reservation.
    tokens: u64,
    ended: Option<Millis>,
}

fn allowance(rng: &mut Rng) -> Allowance {
    let mut some = |range| NonZeroU64::new(rng.u64(range)).filter(|_| rng.u8(..4) > 0);
    Allowance {
        requests_per_minute: some(1..40),
        tokens_per_minute: some(400..4000),
        tokens_per_day: some(400..20_000),
    }
}

fn cost(rng: &mut Rng) -> Cost {
    Cost { prompt: rng.u64(1..100), answers: rng.u64(..3), max_tokens: Some(rng.u64(..150)) }
}

/// A few minutes before midnight.
fn start(rng: &mut Rng) -> Millis {
    20_000 * DAY - rng.u64(..10 * MINUTE)
}

fn used(ledger: &mut Ledger, limit: Limit, now: Millis) -> u64 {
    let any = NonZeroU64::new(1);
    let allowance = Allowance { requests_per_minute: any, tokens_per_minute: any, tokens_per_day: any };
    ledger.standings(&allowance, now)[limit as usize].unwrap().used
}

/// What one round with the store does.
fn sync(ledger: &mut Ledger, store: &mut Ledger, now: Millis) {
    let mut revision = 0;
    if let Some(own) = ledger.own(now) {
        revision = own.revision;
        store.merge(serde_json::from_value(serde_json::to_value(own).unwrap()).unwrap());
    }
    for tally in store.tallies(now) {
        ledger.merge(tally.clone());
    }
    ledger.note_round(revision, now);
}

#[test]
fn gateways_together_never_pass_a_limit_however_their_steps_interleave() {
    for_seeds(100, |rng| {
        let (allowance, mut now) = (allowance(rng), start(rng));
        let mut ledgers = Vec::from_iter((0..rng.u64(1..4)).map(Ledger::new));
        let mut store = Ledger::new(99);
        let mut admitted = Vec::<Admitted>::new();
        let mut open = Vec::<(usize, Reservation, usize)>::new();
        for _ in 0..100 {
            now += rng.u64(..8000);
            // A burst reserves at every gateway before any of it is confirmed.
            let mut unconfirmed = Vec::new();
            for _ in 0..rng.usize(..8) {
                let (gateway, cost) = (rng.usize(..ledgers.len()), cost(rng));
                let reserved = ledgers[gateway].reserve(&allowance, &cost, now);
                unconfirmed.extend(reserved.map(|reservation| (gateway, reservation, rng.u64(..=cost.reserved(0)))));
            }
            rng.shuffle(&mut unconfirmed);
            for (gateway, reservation, tokens) in unconfirmed {
                sync(&mut ledgers[gateway], &mut store, now);
                if ledgers[gateway].confirms(&allowance, &reservation) {
                    open.push((gateway, reservation, admitted.len()));
                    admitted.push(Admitted { at: now, tokens, ended: None });
                } else {
                    ledgers[gateway].cancel(reservation, now);
                }
            }
            for (gateway, reservation, index) in open.extract_if(.., |_| rng.u8(..6) == 0) {
                ledgers[gateway].settle(reservation, admitted[index].tokens, now);
                admitted[index].ended = Some(now);
            }
            for ledger in &mut ledgers {
                sync(ledger, &mut store, now);
            }

            let minute = || admitted.iter().filter(|request| request.at + MINUTE > now);
            let today = admitted.iter().filter(|request| request.ended.unwrap_or(now) / DAY == now / DAY);
            let truth = [minute().count() as u64, minute().map(|it| it.tokens).sum(), today.map(|it| it.tokens).sum()];
            for (limit, allowed) in allowance.iter() {
                assert!(truth[limit as usize] <= allowed, "{limit:?} is passed");
            }
            if open.is_empty() {
                assert_eq!(used(&mut store, Limit::TokensPerDay, now), truth[2]);
            }
        }
    });
}

#[test]
fn a_burst_at_several_gateways_gets_the_whole_limit() {
    for_seeds(300, |rng| {
        let (allowed, now) = (rng.u64(1..30), start(rng));
        let allowance = Allowance { requests_per_minute: NonZeroU64::new(allowed), ..Allowance::default() };
        let (mut ledgers, mut store) = ([0, 1, 2].map(Ledger::new), Ledger::new(99));
        let (mut unsent, mut admitted) = (allowed + rng.u64(..20), 0);
        let mut unwritten = Vec::<(usize, Reservation)>::new();
        let mut written = Vec::new();
        while unsent > 0 || !unwritten.is_empty() || !written.is_empty() {
            let gateway = rng.usize(..3);
            match rng.u8(..8) {
                0..5 if unsent > 0 => {
                    unsent -= 1;
                    let reserved = ledgers[gateway].reserve(&allowance, &Cost::default(), now);
                    unwritten.extend(reserved.map(|reservation| (gateway, reservation)));
                }
                5 | 6 => {
                    sync(&mut ledgers[gateway], &mut store, now);
                    written.extend(unwritten.extract_if(.., |(at, _)| *at == gateway));
                }
                _ if written.is_empty() => {}
                _ => match written.swap_remove(rng.usize(..written.len())) {
                    (gateway, reservation) if ledgers[gateway].confirms(&allowance, &reservation) => admitted += 1,
                    (gateway, reservation) => ledgers[gateway].cancel(reservation, now),
                },
            }
        }
        assert_eq!(admitted, allowed);
    });
}

#[test]
fn the_wait_in_a_refusal_is_neither_short_nor_long() {
    for_seeds(200, |rng| {
        let (allowance, mut now, mut ledger) = (allowance(rng), start(rng), Ledger::new(0));
        if rng.bool() {
            ledger.isolate(2, now);
        }
        for _ in 0..200 {
            now += rng.u64(..1500);
            let cost = cost(rng);
            let reservation = ledger.reserve(&allowance, &cost, now).unwrap_or_else(|exceeded| {
                assert!(exceeded.wait <= MINUTE || exceeded.standing.limit == Limit::TokensPerDay);
                now += exceeded.wait;
                ledger.reserve(&allowance, &cost, now - 1).expect_err("it fits sooner");
                ledger.reserve(&allowance, &cost, now).expect("it fits after the wait")
            });
            // An answer may be longer than was reserved for.
            ledger.settle(reservation, rng.u64(..2 * cost.reserved(0)), now);
        }
    });
}

#[test]
fn a_reservation_stands_while_its_process_lives_and_lapses_when_it_dies() {
    let (mut ledger, mut store, mut now) = (Ledger::new(0), Ledger::new(1), 20_000 * DAY);
    let cost = Cost { prompt: 100, ..Cost::default() };
    let _open = ledger.reserve(&Allowance::default(), &cost, now).unwrap();
    for _ in 0..600 {
        now += 1000;
        sync(&mut ledger, &mut store, now);
        assert_eq!(used(&mut store, Limit::TokensPerDay, now), 100);
    }
    assert_eq!(used(&mut store, Limit::TokensPerDay, now + MINUTE), 0);
}

#[test]
fn a_clock_that_is_set_back_locks_nobody_out() {
    let allowance = Allowance { requests_per_minute: NonZeroU64::new(1), ..Allowance::default() };
    let (mut ledger, now) = (Ledger::new(0), 20_000 * DAY + DAY / 2);
    let _open = ledger.reserve(&allowance, &Cost::default(), now).unwrap();
    assert!(ledger.reserve(&allowance, &Cost::default(), now - 1000).is_err());
    assert!(ledger.reserve(&allowance, &Cost::default(), now - 60 * MINUTE).is_ok());
}

#[test]
fn a_burst_of_long_answers_with_no_limit_passes_the_days_limit_by_at_most_one() {
    for output in [10, 1024, 8000, 30_000] {
        let allowance = Allowance { tokens_per_day: 200_000.try_into().ok(), ..Allowance::default() };
        let (mut ledger, now) = (Ledger::new(0), 20_000 * DAY);
        let cost = Cost { prompt: 100, answers: 1, max_tokens: None };
        let first = ledger.reserve(&allowance, &cost, now).unwrap();
        ledger.settle(first, 100 + output, now);
        let burst = std::iter::from_fn(|| ledger.reserve(&allowance, &cost, now).ok()).count() as u64;
        assert_eq!(burst, (200_000 - 100 - output).div_ceil(100 + output.max(1024)), "{output}");
    }
}

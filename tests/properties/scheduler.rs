use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::sync::{Arc, mpsc};

use fastrand::Rng;
use http::HeaderMap;
use serde_json::{Value, json};
use shunter::config::{Config, Engine, Files, PoolConfig, Role, WorkerConfig};
use shunter::fleet::{Lease, Reading, Worker};
use shunter::policy::{Policy, RoutingRequest};
use shunter::request::{Request, route};
use shunter::scheduler::{Decision, Driver, Outcome, Placement, Pool, PoolState, Ticket};

use crate::for_seeds;

/// One request at a time on each target, the rest waiting in the order of their `max_tokens`.
const ONE_AT_A_TIME: &str = "fn pick(req, targets) {
    let best = targets.min_by(targets.inflight);
    if best.inflight < 1 { best } else { hold(req.max_tokens) }
}";

fn policy(script: &str) -> Arc<Policy> {
    let file = tempfile::Builder::new().suffix(".rhai").tempfile().unwrap();
    std::fs::write(&file, script).unwrap();
    Policy::load(file.path().to_str().unwrap(), &Default::default(), &mut Files::default()).unwrap().into()
}

fn pool(policy: &Arc<Policy>, workers: &[(u16, Option<Role>, u16)], state: &PoolState) -> Arc<Pool> {
    let worker = |&(port, role, dp_size): &(u16, _, _)| {
        let config = WorkerConfig::new(format!("http://worker:{port}").parse().unwrap(), role);
        Arc::new(Worker::assumed(WorkerConfig { dp_size: NonZeroU16::new(dp_size), ..config }, Engine::Vllm))
    };
    let workers = workers.iter().map(worker).collect();
    Pool::new("pool", (&Config::default(), &PoolConfig::default()), policy.clone(), workers, state.clone())
}

fn routing(pool: &Pool, body: Value, now: f64) -> RoutingRequest {
    let request = Request::parse(route::CHAT, HeaderMap::new(), body.to_string().into(), Some("tenant".into()));
    pool.routing(request.unwrap().into(), now)
}

fn place(pool: &Pool, body: Value, now: f64) -> Lease {
    let Decision::Go(placement) = pool.decide(&routing(pool, body, now), &Default::default(), now) else {
        panic!("not placed")
    };
    placement.main
}

fn wait<T: Send + 'static>(
    pool: &Pool,
    routing: RoutingRequest,
    name: T,
    outcomes: &mpsc::Sender<(T, Outcome)>,
) -> Ticket {
    let (outcomes, now) = (outcomes.clone(), routing.arrived);
    pool.wait(routing, now, Box::new(move |outcome| _ = outcomes.send((name, outcome))))
}

fn pass(pool: &Pool, now: f64) {
    Driver::new(f64::INFINITY).run(pool, now, || 0.0);
}

fn take_any<T>(rng: &mut Rng, items: &mut Vec<T>) -> Option<T> {
    (!items.is_empty()).then(|| items.swap_remove(rng.usize(..items.len())))
}

#[test]
fn counts_balance_over_any_sequence_of_events() {
    let policies = [shunter::policy::SHIPPED[0].script, ONE_AT_A_TIME].map(policy);
    let policies = std::panic::AssertUnwindSafe(policies);
    for_seeds(40, |rng| {
        let (state, (sender, outcomes)) = (PoolState::default(), mpsc::channel());
        let reload = |rng: &mut Rng| {
            let roles = rng.choice([[None; 2], [Some(Role::Prefill), Some(Role::Decode)]]).unwrap();
            let first = rng.u16(1..5);
            let workers =
                Vec::from_iter((first..first + 3).map(|port| (port, roles[usize::from(port % 2)], rng.u16(1..3))));
            pool(&policies[rng.usize(..2)], &workers, &state)
        };
        let (mut pool, mut leases, mut tickets, mut now) = (reload(rng), Vec::<Lease>::new(), Vec::new(), 0.0);
        for _ in 0..300 {
            now += rng.f64() * 0.1;
            match rng.u8(..12) {
                0..4 => {
                    let content = rng.alphabetic().to_string().repeat(rng.usize(..40_000));
                    let body =
                        json!({"messages": [{"content": content}], "stream": rng.bool(), "max_tokens": rng.u8(..)});
                    let routing = routing(&pool, body, now);
                    match pool.submit(&routing, now) {
                        Some(outcome) => sender.send(((), outcome)).unwrap(),
                        None => tickets.push(wait(&pool, routing, (), &sender)),
                    }
                }
                4 => drop(take_any(rng, &mut tickets)),
                5 => drop(take_any(rng, &mut leases)),
                6 => leases.iter_mut().filter(|_| rng.bool()).for_each(|lease| lease.first_token(now)),
                7 => take_any(rng, &mut leases).into_iter().for_each(|lease| lease.complete(now, 10)),
                8 => _ = state.fleet.record_failure(&pool.targets[0], now, &Default::default(), "it broke"),
                9 => pool = reload(rng),
                _ => pass(&pool, now),
            }
            for Placement { prefill, main } in outcomes.try_iter().map(|((), outcome)| outcome.unwrap()) {
                leases.extend(prefill.into_iter().chain([main]));
            }
            for target in &*pool.targets {
                let open = leases.iter().filter(|lease| lease.target().id == target.id).count();
                assert_eq!(state.fleet.load(target, now).own as usize, open);
            }
        }
        drop((tickets, leases));
        let left = state
            .fleet
            .column(&pool.targets, now, |facts| facts.requests() + facts.active_tokens() + facts.queued_tokens());
        assert!(left.iter().all(|left| *left == 0.0), "{left:?}");
        assert_eq!((state.waiting(), state.fleet.tenant_inflight("tenant")), (0, 0));
    });
}

#[test]
fn waiters_go_lowest_order_first_and_no_arrival_overtakes_them() {
    let (pool, (sender, outcomes)) =
        (pool(&policy(ONE_AT_A_TIME), &[(1, None, 1)], &PoolState::default()), mpsc::channel());
    let mut running = place(&pool, json!({}), 0.0);
    let mut orders = Vec::from_iter(-150..150);
    fastrand::Rng::with_seed(1).shuffle(&mut orders);
    let join = |order: i32| wait(&pool, routing(&pool, json!({"max_tokens": order}), 0.0), order, &sender);
    let mut tickets: Vec<_> = orders.into_iter().map(join).collect();
    pass(&pool, 0.0);
    for expected in -150..150 {
        drop(running);
        assert!(pool.submit(&routing(&pool, json!({"max_tokens": 999}), 0.0), 0.0).is_none());
        tickets.push(join(999));
        pass(&pool, 0.0);
        let (order, outcome) = outcomes.try_recv().unwrap();
        assert_eq!(order, expected);
        running = outcome.unwrap().main;
    }
}

#[test]
fn room_that_comes_free_during_a_pass_goes_to_the_lowest_order() {
    let (pool, (sender, outcomes)) =
        (pool(&policy(ONE_AT_A_TIME), &[(1, None, 1)], &PoolState::default()), mpsc::channel());
    let running = place(&pool, json!({}), 0.0);
    let join = |order: i32| wait(&pool, routing(&pool, json!({"max_tokens": order}), 0.0), order, &sender);
    // This one is refused for its rank, between the other two.
    let refused = routing(&pool, json!({"routed_dp_rank": 9}), 0.0);
    let _tickets = [join(1), pool.wait(refused, 0.0, Box::new(move |_| drop(running))), join(2)];
    pass(&pool, 0.0);
    pass(&pool, 0.0);
    assert_eq!(outcomes.try_recv().unwrap().0, 1);
}

#[test]
fn thousands_waiting_for_a_busy_rank_block_none_of_hundreds_of_others() {
    let (pool, (sender, outcomes)) =
        (pool(&policy(ONE_AT_A_TIME), &[(1, None, 400)], &PoolState::default()), mpsc::channel());
    let mut running = Vec::from_iter((0..400).map(|rank| place(&pool, json!({"routed_dp_rank": rank}), 0.0)));
    let join = |rank: u16| {
        wait(&pool, routing(&pool, json!({"routed_dp_rank": rank, "max_tokens": rank}), 0.0), rank, &sender)
    };
    let _tickets: Vec<_> = std::iter::repeat_n(0, 3000).chain(1..400).map(join).collect();
    pass(&pool, 0.0);
    running.truncate(1);
    pass(&pool, 0.0);
    assert_eq!(outcomes.try_iter().count(), 399);
}

#[test]
fn a_slow_script_gives_up_its_thread_between_waiters() {
    let (pool, (sender, _outcomes)) =
        (pool(&policy("fn pick(req, targets) { hold(0) }"), &[(1, None, 1)], &PoolState::default()), mpsc::channel());
    let _tickets = Vec::from_iter((0..200).map(|_| wait(&pool, routing(&pool, json!({}), 0.0), (), &sender)));
    let mut driver = Driver::new(0.001);
    let mut asked = 0;
    for run in 1..=200 {
        driver.run(&pool, 0.0, || {
            asked += 1;
            0.002
        });
        assert_eq!(asked, run);
    }
}

#[test]
fn the_prefill_rate_is_learned_through_delays_and_outliers() {
    let policy =
        std::panic::AssertUnwindSafe(policy("fn pick(req, targets) { targets.min_by(targets.queued_tokens) }"));
    for_seeds(12, |rng| {
        let pool = pool(&policy, &[(1, None, 1)], &PoolState::default());
        let rate = rng.choice([1_500.0, 80_000.0]).unwrap();
        let delay = rng.choice([0.0, 0.04, 1.0]).unwrap();
        let mut now = 0.0;
        for number in 0..64 {
            let body = json!({"messages": [{"content": "word".repeat(rng.usize(200..9000))}], "stream": true});
            let mut lease = place(&pool, body, now);
            now += delay + f64::from(lease.claim.tokens) / rate + if number % 16 == 0 { 8.0 } else { 0.0 };
            lease.first_token(now);
        }
        let learned = pool.state.fleet.typical_rate();
        // Outliers move a median by a rank or two. A rate that is too high holds less, so it may err that way.
        assert!((0.95..1.2).contains(&(learned / rate)), "learned {learned}, not {rate}");
    });
}

#[test]
fn concurrent_decisions_never_overfill_a_target() {
    let pool = pool(&policy(ONE_AT_A_TIME), &[(1, None, 2)], &PoolState::default());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..2000 {
                    if let Decision::Go(placement) =
                        pool.decide(&routing(&pool, json!({"max_tokens": 1}), 0.0), &Default::default(), 0.0)
                    {
                        assert_eq!(pool.state.fleet.load(placement.main.target(), 0.0).own, 1);
                    }
                }
            });
        }
    });
}

/// The names of waiters, each with its tenant and whether it is batch, in the order in which one place serves them.
fn order_of_service(script: &str, waiters: &[(&'static str, bool)], seconds_each: f64) -> Vec<(&'static str, bool)> {
    let (pool, (sender, outcomes)) = (pool(&policy(script), &[(1, None, 1)], &PoolState::default()), mpsc::channel());
    let mut running = place(&pool, json!({"max_tokens": 1}), 0.0);
    let join = |&(tenant, is_batch): &(&'static str, bool)| {
        let request = Request::parse(route::CHAT, HeaderMap::new(), r#"{"max_tokens":1}"#.into(), Some(tenant.into()));
        let request = Request { is_batch, ..request.unwrap() };
        wait(&pool, pool.routing(request.into(), 0.0), (tenant, is_batch), &sender)
    };
    let _tickets = Vec::from_iter(waiters.iter().map(join));
    pass(&pool, 0.0);
    let mut order = Vec::new();
    for turn in 0..waiters.len() {
        drop(running);
        pass(&pool, turn as f64 * seconds_each);
        let (name, outcome) = outcomes.try_recv().unwrap();
        running = outcome.unwrap().main;
        order.push(name);
    }
    order
}

#[test]
fn batch_waits_behind_its_tenants_other_requests_but_not_for_ever() {
    let waiters = [vec![("a", true); 3], vec![("a", false); 30]].concat();
    let batch_turns = |seconds_each| {
        let order = order_of_service(ONE_AT_A_TIME, &waiters, seconds_each);
        Vec::from_iter((0..order.len()).filter(|turn| order[*turn].1))
    };
    assert_eq!(batch_turns(0.01), [30, 31, 32]);
    assert_eq!(batch_turns(1.0), [9, 19, 29]);
}

#[test]
fn tenants_take_turns_unless_pick_itself_orders_them() {
    let waiters = [("a", false), ("a", false), ("b", false), ("b", false)];
    let tenants = |script: &str| String::from_iter(order_of_service(script, &waiters, 0.0).iter().map(|it| it.0));
    let with_hook =
        format!("{ONE_AT_A_TIME} fn on_request(req) {{ tag_it(req) }} fn tag_it(req) {{ req.tag(req.tenant) }}");
    assert_eq!(tenants(&with_hook), "abab");
    let with_classes =
        ONE_AT_A_TIME.replace("let best", r#"req.set_class(if req.tenant == "b" { 0 } else { 1 }); let best"#);
    assert_eq!(tenants(&with_classes), "bbaa");
}

/// Under the default policy, the first tenant's percentage of the tokens that an engine with eight slots serves in two
/// minutes. Each tenant has a share, an answer's length, and enough clients to have some always waiting.
fn first_tenants_percentage(tenants: [(f64, u64); 2]) -> f64 {
    const SLOTS: usize = 8;
    const STEP: f64 = 0.02;
    let (sender, outcomes) = mpsc::channel();
    let pool = pool(&policy(shunter::policy::SHIPPED[0].script), &[(1, None, 1)], &PoolState::default());
    let (fleet, target) = (&pool.state.fleet, &pool.targets[0]);
    fleet.tenants(|accounts| accounts.set_shares(&[("0".into(), tenants[0].0), ("1".into(), tenants[1].0)].into()));
    let (mut idle, mut tickets) = (Vec::from_iter(0..48), Vec::from_iter((0..48).map(|_| None)));
    let (mut waiting, mut running) = (VecDeque::new(), Vec::<(usize, Lease, u64)>::new());
    let mut served = [0; 2];
    for step in 0..8000_u64 {
        let now = step as f64 * STEP;
        for (client, lease, _) in running.extract_if(.., |(.., ends)| *ends == step) {
            let output = tenants[client % 2].1;
            served[client % 2] += if step >= 2000 { u64::from(lease.claim.tokens) + output } else { 0 };
            lease.complete(now, output);
            idle.push(client);
        }
        let has_changed = !idle.is_empty();
        for client in idle.drain(..) {
            let (body, tenant) = (r#"{"messages":[{"content":"Hello"}]}"#, (client % 2).to_string());
            let request = Request::parse(route::CHAT, HeaderMap::new(), body.into(), Some(tenant.into()));
            let routing = pool.routing(request.unwrap().into(), now);
            match pool.submit(&routing, now) {
                Some(outcome) => sender.send((client, outcome)).unwrap(),
                None => tickets[client] = Some(wait(&pool, routing, client, &sender)),
            }
        }
        if has_changed || step % 10 == 0 {
            pass(&pool, now);
        }
        for (client, outcome) in outcomes.try_iter() {
            tickets[client] = None;
            waiting.push_back((client, outcome.unwrap().main));
        }
        while let Some((client, lease)) = waiting.pop_front_if(|_| running.len() < SLOTS) {
            running.push((client, lease, step + tenants[client % 2].1));
        }
        if step % 50 == 0 {
            let reading =
                Reading { running: running.len() as f64, waiting: waiting.len() as f64, ..Reading::default() };
            fleet.reconcile(target, fleet.mark(target), Some(reading), now);
        }
    }
    100.0 * served[0] as f64 / (served[0] + served[1]) as f64
}

#[test]
fn the_default_divides_a_full_engine_by_shares_of_real_tokens() {
    for (tenants, expected) in [([(3.0, 40), (1.0, 150)], 75.0), ([(1.0, 200), (2.0, 50)], 33.3)] {
        let got = first_tenants_percentage(tenants);
        assert!((got - expected).abs() <= 3.0, "{got:.1}, not {expected}");
    }
}

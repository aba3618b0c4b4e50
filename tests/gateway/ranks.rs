//! Data-parallel ranks: how a client names one, and how a worker is told.

use crate::support::*;

#[tokio::test]
async fn a_global_rank_reaches_its_worker_as_a_local_one_under_every_policy() {
    let first = Engine::vllm().ranks(2).start().await;
    let second = Engine::vllm().ranks(2).first_rank(2).start().await;
    for policy in ["round_robin", "cache_aware", "rank_pinned"] {
        let gateway = Gateway::start(&pool("main", policy, &[&first, &second])).await;
        for (rank, engine, local) in [(2, &second, 0), (2, &second, 0), (3, &second, 1), (1, &first, 1), (0, &first, 0)]
        {
            assert_eq!(gateway.chat().header(RANK, rank).send().await.ok().engine(), engine.url);
            assert_eq!(engine.last().rank, Some(local));
        }
        for rank in [4, -1] {
            let message = format!("data_parallel_rank {rank} is out of range [0, 4).");
            gateway.chat().header(RANK, rank).send().await.refused(400, &message);
        }
    }
}

#[tokio::test]
async fn a_worker_can_be_told_global_ranks() {
    let global = Engine::vllm().ranks(4).first_rank(4).wants_global_ranks().start().await;
    let local = Engine::sglang().ranks(4).start().await;
    for (engine, stated, told) in [(&global, "rank_numbering = 'global'", 4..8), (&local, "dp_start_rank = 4", 0..4)] {
        let gateway = Gateway::start(&pool_of("main", "round_robin", &[engine.entry(stated)])).await;
        for (rank, told) in (4..8).zip(told) {
            gateway.chat().header(RANK, rank).send().await.ok();
            assert_eq!(engine.last().rank, Some(told));
        }
    }
}

#[tokio::test]
async fn the_header_beats_the_fields_and_nothing_stale_survives() {
    for engine in [Engine::sglang().ranks(4).start().await, Engine::vllm().ranks(4).start().await] {
        let gateway = Gateway::before(&[&engine], "").await;
        for (header, body, rank) in [
            (Some(1), r#"{"routed_dp_rank":2,"data_parallel_rank":3}"#, 1),
            (None, r#"{"data_parallel_rank":3,"routed_dp_rank":2}"#, 2),
            (None, r#"{"routed_dp_rank":null,"data_parallel_rank":3}"#, 3),
            (None, r#"{"routed_dp_rank":1,"routed\u005fdp_rank":2}"#, 2),
        ] {
            header.iter().fold(gateway.post(CHAT, body), |request, rank| request.header(RANK, rank)).send().await.ok();
            let got = engine.last();
            assert_eq!(got.rank, Some(rank), "{body}");
            assert_eq!(got.text().matches("_rank").count() + got.headers.get_all(RANK).iter().count(), 1, "{got:?}");
        }
    }
}

#[tokio::test]
async fn generate_is_pinned_and_embeddings_only_reach_the_worker() {
    let [a, b] = Engine::sglang().ranks(2).several().await;
    let gateway = Gateway::start(&pool_of("main", "round_robin", &[a.entry(""), b.entry("dp_start_rank = 2")])).await;
    gateway.post("/generate", json!({"text": "hi"})).header(RANK, 3).send().await.ok();
    assert_eq!(b.last().rank, Some(1));
    gateway.post("/v1/embeddings", json!({"input": "hi", "routed_dp_rank": 3})).send().await.ok();
    assert_eq!((&b.last().json, b.last().header(RANK)), (&json!({"input": "hi"}), None));
}

#[tokio::test]
async fn a_rank_that_is_no_integer_is_refused() {
    let engine = Engine::sglang().ranks(2).start().await;
    let gateway = Gateway::before(&[&engine], "").await;
    for rank in ["one", "1.0", "", "0, 1"] {
        gateway.chat().header(RANK, rank).send().await.refused(400, "integer");
    }
    for rank in [json!("1"), json!(1.5), json!(true), json!([1])] {
        gateway.post(CHAT, json!({"data_parallel_rank": rank})).send().await.refused(400, "integer");
    }
    gateway.chat().header(RANK, "9".repeat(30)).send().await.refused(400, "out of range");
    assert_eq!(engine.count(), 0);
}

#[tokio::test]
async fn a_rank_that_is_down_or_unprobed_is_never_swapped_for_another() {
    let first = Engine::vllm().ranks(2).start().await;
    let second = Engine::vllm().ranks(2).first_rank(2).start().await;
    second.die().await;
    let gateway = Gateway::before(&[&first, &second], QUICK_CHECKS).await;
    gateway.chat().header(RANK, 3).send().await.refused(503, "data_parallel_rank 3");
    second.revive();
    gateway.reaches(&["up"; 4]).await;
    second.once(Act::error(500));
    assert_eq!(gateway.chat().header(RANK, 3).send().await.status, 500);
    second.die().await;
    gateway.reaches(&["up", "up", "down", "down"]).await;
    gateway.chat().header(RANK, 3).send().await.refused(503, "data_parallel_rank 3");
    gateway.chat().header(RANK, 4).send().await.refused(400, "[0, 4)");
    assert_eq!((first.count(), second.count()), (0, 1));
}

#[tokio::test]
async fn workers_may_share_a_rank() {
    let [a, b] = Engine::sglang().ranks(2).several().await;
    let gateway = Gateway::before(&[&a, &b], "").await;
    for engine in [&a, &b, &a] {
        assert_eq!(gateway.chat().header(RANK, 1).send().await.ok().engine(), engine.url);
        assert_eq!(engine.last().rank, Some(1));
    }
}

#[tokio::test]
async fn in_pd_the_rank_is_decodes_and_rank_pinned_wraps_it_round_prefill() {
    let prefill = Engine::sglang().prefill().ranks(2).start().await;
    let decode = Engine::sglang().decode().ranks(4).start().await;
    let gateway = Gateway::start(&pool("main", "rank_pinned", &[&prefill, &decode])).await;
    for rank in [3, 3, 2, 1, 0] {
        gateway.chat().header(RANK, rank).send().await.ok();
        assert_eq!((prefill.last().rank, decode.last().rank), (Some(rank % 2), Some(rank)));
    }
    gateway.chat().header(RANK, 4).send().await.refused(400, "[0, 4)");
}

//! Prefill and decode on separate workers, in each engine's way.

use crate::support::*;

#[tokio::test]
async fn every_protocol_answers_whole_and_streamed() {
    for (engine, connector) in
        [(Engine::sglang(), ""), (Engine::vllm(), "connector = 'nixl'"), (Engine::vllm(), "connector = 'mooncake'")]
    {
        let (prefill, decode) =
            (engine.clone().prefill().ranks(2).start().await, engine.decode().ranks(2).start().await);
        let gateway = Gateway::start(&(pool("main", "round_robin", &[&prefill, &decode]) + connector)).await;
        assert_eq!(gateway.post(CHAT, chat("hi")).send().await.ok().engine(), decode.url);
        assert_eq!(gateway.post(CHAT, streamed_chat("hi")).send().await.ok().events().len(), 4);
        assert_eq!((prefill.last().rank, decode.last().rank), (Some(1), Some(1)));
        gateway.reconfigure(&(pool("main", "cache_aware", &[&prefill, &decode]) + connector)).await;
        gateway.settles().await;
    }
}

//! What is read line by line: vLLM's metrics, and traces.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert!(shunter::control::readings::vllm(text).by_rank.values().all(|reading| reading.running.is_finite()));
    if let Ok(arrivals) = shunter::workbench::trace::parse("trace", text, 16) {
        assert!(arrivals.is_sorted_by_key(|arrival| arrival.at));
    }
});

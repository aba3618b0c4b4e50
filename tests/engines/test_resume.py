"""Streams that go on at another worker. Each test starts its own engines."""

from cutting import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    assert_cut_streams_resume,
    assert_stream_outlives_a_kill,
)
from engines import sglang, started, vllm
from harness import kill


def test_vllm_workers(tmp_path):
    with started([vllm(), vllm()]) as engines:
        assert_cut_streams_resume(tmp_path, engines[0], [CHAT, COMPLETIONS])
        assert_stream_outlives_a_kill(tmp_path, engines, kill)


def test_sglang_workers(tmp_path):
    with started([sglang()]) as (engine,):
        assert_cut_streams_resume(tmp_path, engine, [CHAT, COMPLETIONS, GENERATE])


def test_sglang_split(tmp_path):
    with started([sglang(role="prefill"), sglang(role="decode")]) as (prefill, decode):
        others = [f'url = "{prefill.url}"']
        assert_cut_streams_resume(tmp_path, decode, [CHAT, GENERATE], others)

"""What vLLM's own classes make of the bodies that the gateway sends."""

import pytest
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from harness import RANK_HEADER
from recorder import (
    BODIES,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PREFILL_RANKS,
    RESPONSES,
    disaggregated_pool,
    every_rank,
    every_way,
    plain_pool,
    send,
    send_to_rank,
)

CLASSES = {
    CHAT: ChatCompletionRequest,
    COMPLETIONS: CompletionRequest,
    MESSAGES: AnthropicMessagesRequest,
    RESPONSES: ResponsesRequest,
}
PROMPT_FIELDS = {"model", "messages", "prompt", "input"}
NIXL_PARAMS = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_engine_id": "engine-1",
    "remote_block_ids": [[4, 5]],
    "from_a_later_version": {"exact": 2**63 - 1, "absent": None},
}

# Each is valid from a client, and wrong for a prefill leg unless it is edited.
STOPS = {"min_tokens": 8, "stop": ["."], "stop_token_ids": [2], "ignore_eos": False}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CASES = {
    "chat": (CHAT, {}),
    "chat-stream": (CHAT, STREAM | STOPS),
    "chat-no-limit": (CHAT, {"max_tokens": None}),
    "chat-newer-limit": (CHAT, {"max_completion_tokens": 64}),
    "completions": (COMPLETIONS, {}),
    "completions-stream": (COMPLETIONS, STREAM | STOPS),
    "messages": (MESSAGES, {}),
    "messages-stream": (MESSAGES, {"stream": True, "min_tokens": 8}),
    "messages-stop": (MESSAGES, {"stop_sequences": ["."]}),
    "responses": (RESPONSES, {}),
    "responses-stream": (RESPONSES, {"stream": True} | STOPS),
    "responses-no-limit": (RESPONSES, {"max_output_tokens": None}),
}

every_route = pytest.mark.parametrize("path", CLASSES)
every_case = pytest.mark.parametrize(("path", "options"), CASES.values(), ids=CASES)


def parse(request):
    return CLASSES[request.path].model_validate(request.json())


def content(request):
    """Return all that the engine reads, but for the transfer and its own ids."""
    parsed = parse(request)
    ignored = {"kv_transfer_params", "request_id"}
    return parsed.model_dump(include=type(parsed).model_fields.keys() - ignored)


def prompt(request):
    return parse(request).model_dump(include=PROMPT_FIELDS)


def rank(request):
    (value,) = request.headers.get_all(RANK_HEADER)
    return int(value)


def sampling(request):
    """Build the sampling parameters, where vLLM checks the limits together."""
    parsed = parse(request)
    if request.path == MESSAGES:
        # vLLM serves this route as a chat; the module that converts it needs Triton.
        shared = {"messages", "max_tokens", "min_tokens", "kv_transfer_params"}
        fields = parsed.model_dump(include=shared | {"vllm_xargs"}, exclude_none=True)
        parsed = ChatCompletionRequest(**fields, stop=parsed.stop_sequences)
    declared = vars(parsed)
    limit = declared.get("max_completion_tokens") or declared.get("max_tokens")
    return parsed.to_sampling_params(limit or 4096, {})


def transfer(request):
    """Return the parameters as the KV connector gets them."""
    return (sampling(request).extra_args or {}).get("kv_transfer_params")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with plain_pool(tmp_path_factory.mktemp("plain"), "vllm") as pool:
        yield pool


@pytest.fixture(scope="module")
def nixl(tmp_path_factory):
    with disaggregated_pool(tmp_path_factory.mktemp("nixl"), "vllm") as pool:
        pool.prefill.reply["kv_transfer_params"] = NIXL_PARAMS
        yield pool


@pytest.fixture(scope="module")
def mooncake(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mooncake")
    with disaggregated_pool(directory, "vllm", 'connector = "mooncake"') as pool:
        yield pool


def legs(fleet, path, options):
    """Send to decode's rank 4, and check what both connectors have in common."""
    sent = send(fleet.gateway, path, BODIES[path] | options, {RANK_HEADER: "4"})
    prefill, decode = fleet.prefill.received(sent), fleet.decode.received(sent)

    assert (rank(prefill), rank(decode)) == (4 % PREFILL_RANKS, 4)
    assert prompt(prefill) == prompt(sent)
    assert not parse(prefill).stream
    assert sampling(prefill).max_tokens == 1
    assert content(decode) == content(sent)
    return prefill, decode


@every_route
@every_rank
@every_way
def test_a_worker_reads_its_local_rank(plain, path, named, way):
    sent, received = send_to_rank(plain, path, named, way)

    assert rank(received) == named % 2
    assert content(received) == content(sent)


@every_case
def test_nixl_relays_prefills_parameters_whole(nixl, path, options):
    prefill, decode = legs(nixl, path, options)

    assert transfer(prefill) == {"do_remote_decode": True, "do_remote_prefill": False}
    assert transfer(decode) == NIXL_PARAMS


@every_case
def test_mooncake_legs_share_a_transfer(mooncake, path, options):
    prefill, decode = legs(mooncake, path, options)

    transfer_id = transfer(prefill)["transfer_id"]
    assert transfer_id
    assert transfer(prefill) == {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        "transfer_id": transfer_id,
    }
    assert transfer(decode) == {
        "do_remote_decode": False,
        "do_remote_prefill": True,
        "transfer_id": transfer_id,
        "remote_engine_id": f"engine-{rank(prefill)}",
        "remote_bootstrap_addr": mooncake.prefill.url,
    }


@every_case
def test_a_mooncake_prefill_stops_only_on_its_limit(mooncake, path, options):
    prefill, _ = legs(mooncake, path, options)

    params = sampling(prefill)
    assert not params.stop
    assert not params.stop_token_ids
    assert params.ignore_eos or params.min_tokens == 1


@pytest.mark.parametrize(
    ("path", "options"),
    [
        (CHAT, {"n": 2}),
        (COMPLETIONS, {"prompt": ["a", "b"]}),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}),
        (COMPLETIONS, {"use_beam_search": True}),
    ],
)
def test_nixl_sends_several_sequences_to_decode_alone(nixl, path, options):
    sent = send(nixl.gateway, path, BODIES[path] | options)

    decode = nixl.decode.received(sent)
    assert transfer(decode) is None
    assert content(decode) == content(sent)
    assert nixl.prefill.seen(sent) == []


@every_route
@pytest.mark.parametrize(
    "members",
    [
        '"kv_transfer_params": {"remote_host": "stale.invalid"}',
        r'"kv\u005ftransfer_params": {"remote_host": "stale.invalid"}',
        '"vllm_xargs": {"kv_transfer_params": "stale.invalid"}',
    ],
    ids=["plain", "escaped", "nested"],
)
def test_a_clients_own_transfer_does_not_reach_the_connector(plain, path, members):
    sent = send(plain.gateway, path, BODIES[path], {RANK_HEADER: "0"}, members)

    assert transfer(sent) is not None
    assert transfer(plain.workers[0].received(sent)) is None

"""What SGLang's own classes make of the bodies that the gateway sends."""

import pytest
from pydantic import TypeAdapter
from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from sglang.srt.entrypoints.api_contract import generate_contract_error
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
from sglang.srt.managers.io_struct import GenerateReqInput

from harness import RANK_HEADER
from recorder import (
    BODIES,
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    MODEL,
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
    CHAT: TypeAdapter(protocol.ChatCompletionRequest),
    COMPLETIONS: TypeAdapter(protocol.CompletionRequest),
    GENERATE: TypeAdapter(GenerateReqInput),
    MESSAGES: TypeAdapter(AnthropicMessagesRequest),
    RESPONSES: TypeAdapter(protocol.ResponsesRequest),
}
ROUTING_FIELDS = set(protocol.PDRoutingFields.model_fields)

every_route = pytest.mark.parametrize("path", CLASSES)


def parse(request):
    if request.path == GENERATE:
        assert generate_contract_error(request.json()) is None
    return CLASSES[request.path].validate_python(request.json())


def content(request):
    """Return all that the engine reads, but for routing and ids that it makes up."""
    fields = vars(parse(request))
    ignored = ROUTING_FIELDS | {"request_id"}
    return {name: fields[name] for name in fields.keys() - ignored}


def rank(request):
    in_body = parse(request).routed_dp_rank
    if request.path == GENERATE:
        return in_body
    return OpenAIServingBase.extract_routed_dp_rank_from_header(None, request, in_body)


def sequences(request):
    """Split a request as the engine does before it schedules one."""
    parsed = parse(request)
    if request.path != GENERATE:
        # The other routes make this class after templating, which needs a tokenizer.
        prompt = parsed.prompt if request.path == COMPLETIONS else "templated"
        first = prompt[0][0] if isinstance(prompt[0], list) else prompt[0]
        field = "text" if isinstance(first, str) else "input_ids"
        parsed = GenerateReqInput(**{field: prompt}, **parsed.pd_routing_kwargs())
    parsed.normalize_batch_and_arguments()
    if parsed.is_single:
        return [parsed]
    return [parsed[index] for index in range(parsed.batch_size)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with plain_pool(tmp_path_factory.mktemp("plain"), "sglang") as pool:
        yield pool


@pytest.fixture(scope="module")
def pd(tmp_path_factory):
    with disaggregated_pool(tmp_path_factory.mktemp("pd"), "sglang") as pool:
        yield pool


def paired_rooms(pd, sent):
    """Check that the legs would find each other; return each sequence's room."""
    prefill, decode = pd.prefill.received(sent), pd.decode.received(sent)
    assert rank(prefill) in range(PREFILL_RANKS)
    rooms = []
    for pair in zip(sequences(prefill), sequences(decode), strict=True):
        room = pair[0].bootstrap_room
        assert 0 < room < 2**63
        assert room % PREFILL_RANKS == rank(prefill)
        for leg in pair:
            assert leg.bootstrap_host == "127.0.0.1"
            assert leg.bootstrap_port == pd.prefill.server_port
            assert leg.bootstrap_room == room
            assert leg.disagg_prefill_dp_rank == rank(prefill)
        rooms.append(room)
    return rooms


@every_route
@every_rank
@every_way
def test_a_worker_reads_its_local_rank(plain, path, named, way):
    sent, received = send_to_rank(plain, path, named, way)

    assert rank(received) == named % 2
    assert content(received) == content(sent)


@every_route
@pytest.mark.parametrize("stream", [False, True])
def test_pd_legs_pair_up_on_the_named_rank(pd, path, stream):
    body = {**BODIES[path], "stream": stream}
    sent = send(pd.gateway, path, body, {RANK_HEADER: "4"})

    assert len(paired_rooms(pd, sent)) == 1
    prefill, decode = pd.prefill.received(sent), pd.decode.received(sent)
    assert (rank(prefill), rank(decode)) == (4 % PREFILL_RANKS, 4)
    assert content(prefill) == content(decode) == content(sent)


@pytest.mark.parametrize(
    ("path", "field", "prompt", "count"),
    [
        (COMPLETIONS, "prompt", ["a", "b", "c", "d"], 4),
        (COMPLETIONS, "prompt", ["a"], 1),
        (COMPLETIONS, "prompt", [[1, 2, 3], [4]], 2),
        (COMPLETIONS, "prompt", [1, 2, 3], 1),
        (GENERATE, "text", ["a", "b", "c", "d"], 4),
        (GENERATE, "text", ["a"], 1),
        (GENERATE, "input_ids", [[1, 2, 3], [4]], 2),
        (GENERATE, "input_ids", [[1, 2, 3]], 1),
        (GENERATE, "input_ids", [1, 2, 3], 1),
    ],
)
def test_each_prompt_of_a_batch_has_its_own_room(pd, path, field, prompt, count):
    sent = send(pd.gateway, path, {"model": MODEL, field: prompt}, {RANK_HEADER: "2"})

    rooms = paired_rooms(pd, sent)
    assert len(rooms) == len(set(rooms)) == count


def test_a_null_text_does_not_hide_a_batch_of_ids(pd):
    sent = send(pd.gateway, GENERATE, {"input_ids": [[1], [2]], "text": None})

    assert len(set(paired_rooms(pd, sent))) == 2


def test_a_repeated_prompt_is_counted_as_the_engine_reads_it(pd):
    again = r'"t\u0065xt": ["a", "b", "c"]'
    sent = send(pd.gateway, GENERATE, {"text": "a"}, raw_members=again)

    assert len(set(paired_rooms(pd, sent))) == 3


@every_route
def test_a_clients_own_bootstrap_fields_do_not_reach_the_engine(pd, path):
    body = {**BODIES[path], "bootstrap_room": 7, "disagg_prefill_dp_rank": 9}
    escaped = r'"bootstrap\u005fhost": "stale.invalid", "\u0062ootstrap_room": 7'
    sent = send(pd.gateway, path, body, raw_members=escaped)

    assert paired_rooms(pd, sent) != [7]


def test_internal_fields_keep_their_defaults(plain):
    internal = {
        "rid": "mine",
        "bootstrap_host": "stale.invalid",
        "bootstrap_port": 1,
        "bootstrap_room": 7,
        "bootstrap_pair_key": "key",
        "decode_tp_size": 2,
        "disagg_prefill_dp_rank": 1,
        "http_worker_ipc": "mine",
        "lora_id": "mine",
        "received_time": 1.0,
    }
    body = {**BODIES[GENERATE], **internal}
    sent = send(plain.gateway, GENERATE, body, {RANK_HEADER: "0"})

    parsed, default = parse(plain.workers[0].received(sent)), GenerateReqInput()
    for name in internal:
        assert getattr(parsed, name) == getattr(default, name), name

"""Stands in, with plain torch, for the CPU kernels that vLLM's wheel lacks.

They are enough for a Llama-shaped model with no speculative decoding. Their names and
the order of their arguments are vLLM's.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def _rows(requests, query_starts):
    """Give each row of a batch with its request and the bounds of its tokens."""
    starts = query_starts.tolist()
    return [
        (row, request, starts[row], starts[row + 1])
        for row, request in enumerate(requests.tolist())
    ]


def gather_block_table_cpu(block_table, output, requests, num_blocks, _padded):
    for row, request in enumerate(requests.tolist()):
        count = int(num_blocks[request])
        output[row, :count] = block_table[request, :count]


def compute_slot_mapping_cpu(
    block_table, slots, requests, query_starts, positions, block_size, enabled, pad
):
    slots.fill_(pad)
    if not enabled:
        return
    for _, request, start, end in _rows(requests, query_starts):
        at = positions[start:end]
        blocks = block_table[request][at // block_size].long()
        slots[start:end] = blocks * block_size + at % block_size


def prepare_prefill_inputs_cpu(
    input_ids, next_tokens, requests, query_starts, all_ids, prefill_len, computed
):
    for _, request, start, end in _rows(requests, query_starts):
        done, total = int(computed[request]), int(prefill_len[request])
        if done < total:
            after = done + end - start
            input_ids[start:end] = all_ids[request, done:after]
            next_tokens[..., request] = all_ids[request, after] if after < total else 0


def prepare_pos_seq_lens_cpu(requests, query_starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, request, start, end in _rows(requests, query_starts):
        done = int(computed[request])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


def combine_sampled_and_draft_tokens_cpu(
    input_ids, requests, last, query_starts, seq_lens, prefill_len, *_
):
    rows = _rows(requests, query_starts)
    for row, request, _, end in rows:
        if seq_lens[row] > prefill_len[request]:
            input_ids[end - 1] = int(last[request])
    return torch.tensor([end - 1 for *_, end in rows], dtype=torch.int64)


def post_update_cpu(
    requests,
    computed,
    last,
    counts,
    sampled,
    num_sampled,
    num_rejected,
    query_starts,
    all_ids,
    total_len,
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : int(num_sampled[row])].tolist():
            last[request] = token
            if total_len[request] < all_ids.shape[1]:
                all_ids[request, int(total_len[request])] = token
            total_len[request] += 1
            if counts is not None:
                counts[request, token] += 1
        if query_starts is not None:
            computed[request] += int(query_starts[row + 1] - query_starts[row])
        computed[request] -= int(num_rejected[row])


def get_prompt_logprobs_token_ids_cpu(count, query_starts, requests, computed, all_ids):
    output = torch.zeros(count, dtype=torch.int64)
    for _, request, start, end in _rows(requests, query_starts):
        ids = all_ids[request, int(computed[request]) + 1 :][: end - start]
        output[start : start + len(ids)] = ids
    return output


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, scales, *_):
    tokens = logits.argmax(-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            seed = hash((int(seeds[request]), int(positions[row]))) % 2**63
            generator = torch.Generator().manual_seed(seed)
            noise = torch.empty(logits.shape[1]).exponential_(generator=generator)
            scaled = logits[row].float() / (temperature if scales else 1)
            tokens[row] = (scaled - noise.log()).argmax()
    return tokens


def apply_logit_bias_cpu(
    logits,
    requests,
    positions,
    num_allowed,
    allowed_ids,
    num_biased,
    biased_ids,
    biases,
    min_lens,
    num_stops,
    _restore,
    stop_ids,
    _check,
):
    for row, request in enumerate(requests.tolist()):
        if count := int(num_allowed[request]):
            ids = allowed_ids[request, :count].long()
            kept = logits[row, ids]
            logits[row] = -torch.inf
            logits[row, ids] = kept
        if count := int(num_biased[request]):
            logits[row, biased_ids[request, :count].long()] += biases[request, :count]
        count = int(num_stops[request])
        if count and positions[row] + 1 < min_lens[request]:
            logits[row, stop_ids[request, :count].long()] = -torch.inf


def cpu_attn_get_scheduler_metadata(**_):
    return None


def cpu_attn_reshape_and_cache(
    key, value, key_cache, value_cache, slot_mapping, *_, **__
):
    live = (slot_mapping >= 0).nonzero()[:, 0]
    slots, block_size = slot_mapping[live], key_cache.shape[2]
    key_cache[slots // block_size, :, slots % block_size] = key[live]
    value_cache[slots // block_size, :, slots % block_size] = value[live]


def cpu_attention_with_kv_cache(
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    block_table,
    **_,
):
    starts, block_size = query_start_loc.tolist(), key_cache.shape[2]
    for row, length in enumerate(seq_lens.tolist()[: len(starts) - 1]):
        start, end = starts[row], starts[row + 1]
        new = end - start
        if new == 0 or length == 0:
            continue
        blocks = block_table[row, : -(-length // block_size)].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = None
        if new > 1:
            mask = torch.ones(new, length, dtype=torch.bool).tril(length - new)
        queries = query[start:end].transpose(0, 1)[None]
        attended = scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)

"""Convert a SmolLM2 checkpoint to GGUF without torch.

Usage: to_gguf.py CHECKPOINT_DIR OUTPUT_FILE
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Weights = NDArray[np.float32]

ARCH = gguf.MODEL_ARCH.LLAMA
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """Read a safetensors file by hand, since numpy has no bfloat16."""
    data = memoryview(path.read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:header_end]))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}; only BF16 is supported")
        start, end = (header_end + offset for offset in entry["data_offsets"])
        # A bfloat16 is the upper half of a float32.
        bits = np.frombuffer(data[start:end], dtype="<u2").astype(np.uint32) << 16
        yield name, bits.view(np.float32).reshape(entry["shape"])


def interleave_rotary_rows(weights: Weights, head_size: int) -> Weights:
    """Reorder each head: the checkpoint rotates rows (i, i + half), GGUF neighbours."""
    half = head_size // 2
    order = [row for i in range(half) for row in (i, i + half)]
    heads = weights.reshape(-1, head_size, weights.shape[1])
    return heads[:, order, :].reshape(weights.shape)


def add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    settings = json.loads((checkpoint / "tokenizer_config.json").read_bytes())
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if token in special else kinds.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def add_weights(writer: gguf.GGUFWriter, path: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(ARCH, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for source, weights in read_tensors(path):
        name = names.get_name(source, try_suffixes=[".weight"])
        if name is None:
            raise ValueError(f"{source} is not a tensor of a Llama model")
        if source.endswith(("q_proj.weight", "k_proj.weight")):
            weights = interleave_rotary_rows(weights, head_size)
        if weights.ndim == 1:
            # llama.cpp takes norms as float32 only.
            writer.add_tensor(name, weights)
        else:
            blocks = gguf.quantize(weights, QUANTIZATION)
            writer.add_tensor(name, blocks, raw_dtype=QUANTIZATION)


def convert(checkpoint: Path, output: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, gguf.MODEL_ARCH_NAMES[ARCH])
    add_dimensions(writer, config)
    add_tokenizer(writer, checkpoint)
    add_weights(writer, checkpoint / "model.safetensors", config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert SmolLM2 to GGUF.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    convert(args.checkpoint, args.output)


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Write a synthetic trace of one shape, in Mooncake's format, for `shunter replay`.

Each shape loads eight simulated workers to a little over half at rate 2.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass

BLOCK_TOKENS = 512


@dataclass
class Shape:
    """Sessions of turns, each adding to the last. Lengths are medians, in tokens."""

    sessions_per_s: float
    system_prompts: int
    system_tokens: int
    turns: int
    turn_tokens: int
    output_tokens: int
    pause_s: float


SHAPES = {
    "short-chats": Shape(6, 20, 512, 4, 150, 150, 20),
    "shared-system": Shape(3, 1, 24_576, 2, 600, 120, 20),
    "agents": Shape(0.25, 3, 8192, 25, 1500, 120, 10),
    "no-reuse": Shape(3, 1, 0, 1, 6000, 200, 0),
}


def requests(
    shape: Shape, seconds: float, rng: random.Random
) -> Iterator[tuple[float, int, int, list[int]]]:
    system_blocks = shape.system_tokens // BLOCK_TOKENS
    fresh_ids = itertools.count(shape.system_prompts * system_blocks)
    start = 0.0
    while (start := start + rng.expovariate(shape.sessions_per_s)) < seconds:
        first_id = rng.randrange(shape.system_prompts) * system_blocks
        ids, tokens, at = (
            list(range(first_id, first_id + system_blocks)),
            shape.system_tokens,
            start,
        )
        for _ in range(rng.randint(1, 2 * shape.turns - 1)):
            tokens += 1 + int(shape.turn_tokens * rng.lognormvariate(0, 0.9))
            output = 1 + int(shape.output_tokens * rng.lognormvariate(0, 0.7))
            ids += itertools.islice(fresh_ids, tokens // BLOCK_TOKENS - len(ids))
            if at < seconds:
                yield at, tokens, output, [*ids, next(fresh_ids)]
            tokens += output
            at += shape.pause_s * (0.5 + rng.random())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for at, tokens, output, ids in sorted(
        requests(SHAPES[args.shape], args.seconds, random.Random(args.seed))
    ):
        line = {
            "timestamp": round(at * 1000),
            "input_length": tokens,
            "output_length": output,
            "hash_ids": ids,
        }
        print(json.dumps(line))


if __name__ == "__main__":
    main()

"""Sets what `shunter replay` predicts beside what live runs measured."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

CONFIG, TRACE, STATUS = "shunter.toml", "trace.jsonl", "status.json"
UNTIMED = "untimed.jsonl"


@dataclass
class Means:
    first_token_s: float
    whole_s: float


@dataclass
class LiveRun:
    """Its folder holds the gateway's config, its trace and its last status."""

    policy: str
    folder: Path
    means: Means

    @classmethod
    def of(cls, policy: str, folder: Path, times: Sequence[Means]) -> "LiveRun":
        first_token_s = statistics.mean(each.first_token_s for each in times)
        whole_s = statistics.mean(each.whole_s for each in times)
        return cls(policy, folder, Means(first_token_s, whole_s))


def predict(binary: Path, run: LiveRun, trace: str, policies: list[str]) -> list[Means]:
    fleet = ["--config", CONFIG, "--status", STATUS]
    command = [str(binary), "replay", trace, *fleet, "--json", "--policy", *policies]
    lines = subprocess.check_output(command, cwd=run.folder).splitlines()
    return [Means(it["ttft_mean"], it["total_mean"]) for it in map(json.loads, lines)]


def write_untimed(folder: Path) -> None:
    """Without its times, a trace leaves the speeds to the gateway's status."""
    lines = map(json.loads, (folder / TRACE).read_text().splitlines())
    untimed = (json.dumps(line | {"served": None}) for line in lines)
    (folder / UNTIMED).write_text("\n".join(untimed))


def ranking(means: Sequence[Means]) -> list[int]:
    return sorted(range(len(means)), key=lambda index: means[index].first_token_s)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def report(binary: Path, runs: Sequence[LiveRun]) -> None:
    """Each run's records predict every run, so most figures are for another policy."""
    policies = [run.policy for run in runs]
    live = [run.means for run in runs]
    print_row("mean first token, whole answer", *policies, "same order")
    print_row(*["---"] * (len(runs) + 2))
    times = (f"{it.first_token_s:.3f} s, {it.whole_s:.2f} s" for it in live)
    print_row("live", *times, "")
    for trace, source in [(TRACE, "trace's times"), (UNTIMED, "status alone")]:
        for run in runs:
            write_untimed(run.folder)
            predicted = predict(binary, run, trace, policies)
            errors = (
                f"{guess.first_token_s / real.first_token_s - 1:+.0%}, "
                f"{guess.whole_s / real.whole_s - 1:+.0%}"
                for guess, real in zip(predicted, live, strict=True)
            )
            is_same = ranking(predicted) == ranking(live)
            name = f"{source}, recorded under {run.policy}"
            print_row(name, *errors, "yes" if is_same else "no")

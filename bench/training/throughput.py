#!/usr/bin/env python3
"""Measures steps per second with no failures, beside DDP on Gloo and torchft.

All contenders live in the same processes, and take turns in shuffled order. A peer that has several
set-ups counts with its best in each round.
"""

import argparse
import statistics

from setting import ENVIRONMENT, HERE, Command, enter, results_in, run_script, run_together

MODELS = ("cnn", "mlp", "wide-mlp", "transformer")
OURS = ("Muster", "Muster, TCP", "DDP on Muster")
PEERS = ("DDP on Gloo", "torchft")


def best(rates: dict[str, float], name: str) -> float:
    return max(rate for setup, rate in rates.items() if setup.partition("/")[0] == name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.15, help="of each turn")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    args = parser.parse_args()
    if args.ranks < 2 or args.rounds < 1:
        parser.error("it needs two ranks or more, and a round or more")
    program: Command = [enter() / "python", HERE / "throughput_rank.py"]
    shared = [str(each) for each in (args.ranks, args.rounds, args.seconds, *args.models)]
    commands = [[*program, str(rank), *shared] for rank in range(args.ranks)]
    results = results_in(run_together(commands, {**ENVIRONMENT, "RUST_LOG": "off"}, limit=3600))

    print(
        f"Steps per second at {args.ranks} ranks, and Muster's ratios: over shared memory / TCP.\n"
    )
    titles = [*OURS, *PEERS, *(f"Ratio to {each}" for each in PEERS)]
    print("| Model | Parameters |", " | ".join(titles), "|\n|---|--:|" + "--:|" * len(titles))
    for model in args.models:
        own = [each for each in results if each["model"] == model]
        rounds = [each["rates"] for each in own]
        cells = [
            f"{statistics.median(best(each, name) for each in rounds):.1f}"
            for name in (*OURS, *PEERS)
        ]
        for peer in PEERS:
            ratios = [
                statistics.median(each[name] / best(each, peer) for each in rounds)
                for name in OURS[:2]
            ]
            cells.append(" / ".join(f"{ratio:.2f}" for ratio in ratios))
        print(f"| {model} | {own[0]['parameters']:,} |", " | ".join(cells), "|")


if __name__ == "__main__":
    run_script(main)

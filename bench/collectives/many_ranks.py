#!/usr/bin/env python3
"""Times allreduce among many ranks on a slow network, beside what the cost model predicts.

The model is given that network's delay and rate. Each host is a network namespace, so it needs
root, and says so and does nothing without it. The rate is low because this host forwards every
packet: two cores manage about 600 Mbit/s for all links together.
"""

import argparse
import statistics
from typing import NamedTuple

from cases import Case, human_number, human_size, new_parser, parse_size, print_table, whole_number
from namespaces import Host, network, obstacle
from programs import PROGRAMS, Command, Result, build, log, run_ranks, run_script


class Trial(NamedTuple):
    name: str
    flags: tuple[str, ...] = ()
    algorithm: str = "auto"
    ranks_per_host: int = 1


TRIALS = (
    Trial("fixed order, by a ring", algorithm="ring"),
    Trial("fixed order"),
    Trial("fast order", ("--fast",)),
    Trial("quantized, fixed order", ("--quantized",)),
    Trial("quantized, fast order", ("--quantized", "--fast")),
    Trial("fixed order, by a ring", algorithm="ring", ranks_per_host=4),
    Trial("fast order", ("--fast",), ranks_per_host=4),
    Trial("quantized, fast order", ("--quantized", "--fast"), ranks_per_host=4),
)


def measure(trial: Trial, hosts: list[Host], arguments: argparse.Namespace) -> Result:
    command: Command = [
        PROGRAMS / "muster_rank",
        "--transport=auto",
        f"--ranks-per-host={trial.ranks_per_host}",
        f"--round-us={arguments.delay_ms * 1000}",
        f"--mbit={arguments.mbit}",
        *trial.flags,
        str(Case("allreduce", arguments.bytes)),
    ]
    own = [hosts[rank // trial.ranks_per_host] for rank in range(arguments.ranks)]
    places = [(host.prefix, host.address) for host in own]
    (result,) = run_ranks(command, places, {"MUSTER_ALGORITHM": trial.algorithm})
    return result


def main() -> None:
    parser = new_parser(__doc__, rounds=3)
    parser.add_argument("--bytes", type=parse_size, default="128KiB", help="default: %(default)s")
    parser.add_argument(
        "-n", "--ranks", type=int, choices=range(8, 132, 4), default=64, metavar="N"
    )
    parser.add_argument("--mbit", type=whole_number(1, 100_000), default=4, help="default: 4")
    parser.add_argument("--delay-ms", type=whole_number(1, 500), default=10, help="default: 10")
    arguments = parser.parse_args()
    if reason := obstacle():
        print(f"The many ranks are skipped: {reason}.")
        return
    if not arguments.no_build:
        build(["delay_line", "muster_rank"])
    results: dict[Trial, list[Result]] = {trial: [] for trial in TRIALS}
    # A larger burst would let a short round pass the limit untouched.
    with network(arguments.ranks, arguments.mbit, arguments.delay_ms, burst_kib=4) as hosts:
        for number in range(1, arguments.rounds + 1):
            log(f"round {number} of {arguments.rounds}")
            for trial in TRIALS:
                results[trial].append(measure(trial, hosts, arguments))
    print(
        f"A float32 allreduce of {human_size(arguments.bytes)} among {arguments.ranks} ranks, with"
        f" {arguments.mbit} Mbit/s for each host and {arguments.delay_ms} ms of delay each way.\n"
    )
    rows = []
    for trial, rounds in results.items():
        taken = statistics.median(float(each["median_us"]) for each in rounds) / 1000
        predicted = float(rounds[0]["predicted_us"]) / 1000
        figures = [human_number(taken), human_number(predicted), f"{taken / predicted:.2f}"]
        rows.append([trial.name, rounds[0]["algorithm"], str(trial.ranks_per_host), *figures])
    print_table(
        ["Call", "Algorithm"], ["Ranks on a host", "Milliseconds", "Predicted", "Ratio"], rows
    )


if __name__ == "__main__":
    run_script(main)

"""Holds a framework's script on Muster, with and without a death, to the same script's on DDP.

The workers are forks of this process, which must therefore leave CUDA alone.
"""

import argparse
import functools
import math
import os
import sys
import time
from pathlib import Path

os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "GLOO_SOCKET_IFNAME": "lo"}
sys.path.append(str(Path(__file__).resolve().parents[1] / "frameworks/adapted"))

import torch

import jobs
import programs
from nccl_settings import sharing_for_nccl

PROGRAMS = {
    "trainer": programs.trainer,
    "lightning": programs.lightning_fit,
    "accelerate": programs.accelerate_loop,
}
CASES = {
    "undisturbed": {},
    "rank 0 replaced": {"kills": [jobs.Kill(0, 21, "training")]},
    "rank 1 gone": {"kills": [jobs.Kill(1, 23, "training")], "replace": "never"},
}
FIRST_SCALE = 2.0**20  # So large that some steps overflow.


def work(program, setup, folder, on_muster):
    """Returns the weights and the loss's scale."""
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    # In float16 the workers are seen to share their GPU, so they use the links.
    os.environ |= {} if setup.half else sharing_for_nccl(os.environ["RANK"])
    scalers, make = [], torch.amp.GradScaler.__init__

    def make_scaler(self, *args, **kwargs):
        make(self, *args, **kwargs)
        self._init_scale = FIRST_SCALE
        scalers.append(self)

    torch.amp.GradScaler.__init__ = make_scaler
    weights = program(folder, on_muster, setup=setup)
    assert torch.cuda.max_memory_allocated() > 48 << 20
    return weights, min((each.get_scale() for each in scalers), default=None)


def is_close(row, other, tolerance):
    return row.keys() == other.keys() and all(
        math.isclose(value, other[name], rel_tol=tolerance, abs_tol=tolerance / 10)
        or (math.isnan(value) and math.isnan(other[name]))
        for name, value in row.items()
    )


def compare(outcome, expected, half):
    """Returns the largest error in a weight."""
    # The job would survive this, at the cost of a new quorum.
    assert "out of step" not in outcome.output, "the workers' calls were not in the same order"
    wanted, wanted_scale = expected.results[0]
    errors = []
    for weights, scale in outcome.results.values():
        assert scale == wanted_scale, f"the scale is {scale}, and not {wanted_scale}"
        torch.testing.assert_close(weights, wanted, rtol=0, atol=1e-4 if half else 1e-5)
        errors += [(weights[name] - wanted[name]).abs().max().item() for name in wanted]
    assert outcome.files() == expected.files(), f"{outcome.files()} are not {expected.files()}"
    # A line may come from each worker, as all have the same local rank.
    logs = programs.logs_of(outcome), programs.logs_of(expected)
    for rows, others in (logs, logs[::-1]):
        for row in rows:
            is_found = any(is_close(row, each, 1e-2 if half else 1e-3) for each in others)
            assert is_found, f"only one job has logged {row}"
    return max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=PROGRAMS)
    parser.add_argument("--half", action="store_true")
    args = parser.parse_args()
    setup = programs.Setup(True, args.half, large=True)
    program = functools.partial(work, PROGRAMS[args.framework], setup)
    # A sum of three depends on its order, and float16 would magnify that.
    size = 2 if args.half else 3

    def run(name, **options):
        began = time.monotonic()
        print(f"== {name}", flush=True)
        outcome = jobs.run(program, Path(name).resolve(), size, **options)
        print(f"{outcome.output}== {name} took {time.monotonic() - began:.0f} s", flush=True)
        return outcome

    expected, failures = run("DDP", on_muster=False), []
    weights, scale = expected.results[0]
    assert all(each.isfinite().all() for each in weights.values())
    # A scale that halves in most steps would leave nothing to compare.
    assert not args.half or FIRST_SCALE / 2**8 <= scale < FIRST_SCALE, scale
    with open("report", "a") as report:
        if args.half:
            print(
                f"steps that overflowed: {math.log2(FIRST_SCALE / scale):.0f}",
                file=report,
                flush=True,
            )
        for name, options in CASES.items():
            try:
                outcome = run(name, **options)
                assert len(outcome.results) == size - ("replace" in options)
                error = compare(outcome, expected, args.half)
            except AssertionError as failure:
                print(failure, flush=True)
                failures.append(name)
            else:
                print(f"{name}, largest error: {error:.1e}", file=report, flush=True)
    if failures:
        sys.exit(f"failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()

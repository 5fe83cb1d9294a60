"""As exact_sum.cc, with --way=Python or NumPy."""

import argparse
import sys
import time

import numpy as np

import muster

parser = argparse.ArgumentParser()
parser.add_argument("--way")
for name in ("--count", "--terms", "--repeats"):
    parser.add_argument(name, type=int)
args = parser.parse_args()

term = np.resize(np.arange(1, 252, dtype=np.float32), args.count)
total, scaled = np.empty_like(term), np.empty_like(term)
ours = muster.ExactSum(args.count, args.terms)
sums = np.empty(args.count, np.int64)


def with_muster() -> None:
    ours.clear()
    for _ in range(args.terms):
        ours.add(term)
    ours.read(total)


def with_numpy() -> None:
    """It does not check the terms' range."""
    sums.fill(0)
    for _ in range(args.terms):
        np.rint(np.multiply(term, 2.0**32, out=scaled), out=scaled)
        np.add(sums, scaled, out=sums, dtype=np.int64, casting="unsafe")
    np.multiply(sums, 2.0**-32, out=total, dtype=np.float32)


add_up = with_numpy if args.way == "NumPy" else with_muster
add_up()
began = time.perf_counter()
for _ in range(args.repeats):
    add_up()
print((time.perf_counter() - began) / args.repeats)
if not np.array_equal(total, args.terms * term):
    sys.exit("the sum is wrong")

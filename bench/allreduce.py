#!/usr/bin/env python3
"""Runs collectives/compare.py for allreduce at 2 ranks. It takes the same flags."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    script = Path(__file__).resolve().parent / "collectives" / "compare.py"
    flags = ["--operations=allreduce", "--ranks=2", *sys.argv[1:]]
    os.execv(sys.executable, [sys.executable, str(script), *flags])

"""How the wide benchmark judges its cells."""

import json
import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).resolve().parents[2] / "bench/wide/run.py"


def report_of(tmp_path, *cells):
    results = tmp_path / "cells.jsonl"
    shared = {"feature": "get", "interface": "C", "input": "small"}
    results.write_text("".join(json.dumps(shared | cell) + "\n" for cell in cells))
    return subprocess.check_output([sys.executable, RUN, "--show", "--results", results], text=True)


def test_a_ratio_pairs_the_best_peer_with_muster_in_each_round(tmp_path):
    values = {"Muster": [1, 10, 4], "slow": [9, 90, 9], "fast": [2, 5, 3]}
    report = report_of(tmp_path, {"values": values, "limits": {"bare loop": [0.5, 1, 1]}})
    assert "| fast | 4 s | 3 s | **0.75** | 0.50 to 2.00 | 1 | 1 s (0.25) |" in report
    assert "Behind the best peer: 1 of 1.\n- get, C, small: 0.75 of fast\n" in report


def test_the_cell_that_is_furthest_from_its_goal_comes_first(tmp_path):
    report = report_of(
        tmp_path,
        {"input": "no peer", "values": {"Muster": [9]}, "limits": {"bare loop": [1]}},
        {"input": "level", "values": {"Muster": [1], "peer": [1]}},
        {"input": "ahead", "values": {"Muster": [2], "peer": [3]}, "goal": 2},
    )
    inputs = [line.split(" | ")[2] for line in report.splitlines() if line.startswith("| get")]
    assert inputs == ["ahead", "level", "no peer"]
    assert "Behind the best peer: 0 of 2." in report
    assert "of their own: 1 of 1.\n- get, C, ahead: 1.50, for a goal of 2\n" in report


def test_growth_is_judged_for_ten_times_the_input(tmp_path):
    report = report_of(
        tmp_path,
        {"input": "1", "size": 1, "values": {"Muster": [1]}},
        {"input": "100", "size": 100, "values": {"Muster": [121]}},
        {"input": "1000", "size": 1000, "values": {"Muster": [121 * 13]}},
        {"input": "10", "size": 10, "unit": "B", "values": {"Muster": [1e6]}},
    )
    assert "the input: 1 of 2.\n- get, C, 100 to 1000: 13.0-fold\n" in report


def test_a_cell_that_is_measured_again_counts_once(tmp_path):
    cells = [{"values": {"Muster": [ours], "peer": [2]}} for ours in (4, 1)]
    assert "Behind the best peer: 0 of 1." in report_of(tmp_path, *cells)

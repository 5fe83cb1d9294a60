"""`muster status`, the pages, the metrics and the event log."""

import json
import re
import signal
import subprocess
from datetime import timedelta

import pytest

from muster import torchft
from rig import BEARER, LONG_HEARTBEAT, ODD_NAME, await_members, events_in, fetch, kill_worker

PHASES = ["detection", "restart", "quorum", "transfer", "first_commit"]


@pytest.fixture
def job(rig):
    """Its address, and its `muster run`."""
    address = rig.new_address()
    flags = ("--bind", address, "--event-log", rig.folder / "events", "--join-timeout=10m")
    return address, rig.muster("run", "-n", 3, *flags, *rig.worker)


def metrics_of(address):
    status, text = fetch(address, "/metrics", Authorization=BEARER)
    assert status == 200
    pairs = (line.rsplit(" ", 1) for line in text.split("\n") if line.startswith("muster_"))
    return {name: float(value) for name, value in pairs}


def test_a_recovery_shows_with_its_phases_in_the_status_the_metrics_and_the_event_log(rig, job):
    address, host = job
    kill_worker(host, 3, rank=1)
    status = rig.await_status(
        address, lambda s: any(r["done"] for r in s["recoveries"]) and s["steps_per_second"]
    )
    (recovery,) = status["recoveries"]
    assert (recovery["rank"], recovery["bytes"], list(recovery["phases"])) == (1, 8, PHASES)
    assert set(recovery["sources"]) <= {0, 2}
    assert all(recovery["phases"][phase] > 0 for phase in PHASES[1:])
    assert 0 < status["goodput"] <= 1
    assert json.loads(fetch(address, "/status.json", Authorization=BEARER)[1])["recoveries"] == [
        recovery
    ]

    metrics = metrics_of(address)
    assert (metrics["muster_failures_total"], metrics["muster_recoveries_total"]) == (1, 1)
    assert (metrics["muster_last_recovery_bytes"], metrics["muster_quorum_members"]) == (8, 3)
    for phase, seconds in recovery["phases"].items():
        assert metrics[f'muster_last_recovery_seconds{{phase="{phase}"}}'] == pytest.approx(
            seconds, abs=1e-5
        )

    rig.finish(host)
    events = events_in(rig.folder / "events")
    kinds = [event["event"] for event in events]
    assert kinds.index("quorum_broken") < kinds.index("recovered") < kinds.index("finished")
    assert events[kinds.index("recovered")]["phases"] == recovery["phases"]


def test_it_names_the_straggler_and_whoever_holds_a_step_up(rig, job):
    address, host = job
    (rig.folder / "slow-2").touch()
    rig.await_status(address, lambda status: [s["rank"] for s in status["stragglers"]] == [2])
    (rig.folder / "stall-1").touch()
    status = rig.await_status(address, lambda status: status["waiting"])
    assert re.fullmatch(
        r"waiting for rank 1, in the program's own code for \S+", *status["waiting"]
    )
    assert "waiting for rank 1" in rig.ask("status", address)[1]
    (rig.folder / "stall-1").unlink()
    assert rig.finish(host) == [0, 1, 2]


def test_it_names_a_member_that_has_fallen_silent(rig):
    address = rig.new_address()
    rig.serve(address, "--heartbeat-timeout=2s")
    worker = rig.by_hand(address, 0, 1)
    await_members(worker, 1)
    worker.send(signal.SIGSTOP)
    rig.await_status(
        address, lambda status: "waiting for rank 0, silent for" in str(status["waiting"])
    )


def test_watch_follows_a_job_to_its_end_through_a_restart_of_the_coordinator(rig):
    address = rig.new_address()
    flags = ("--state-dir", rig.folder / "state", LONG_HEARTBEAT)
    server = rig.serve(address, *flags)
    worker = rig.by_hand(address, 0, 1)
    watch = rig.muster("status", "--watch", "--json", "--interval=20ms", address)
    watch.await_record(lambda status: status["step"] > 0, 0)
    server.kill()
    watch.await_log("no Muster coordinator answers")
    rig.serve(address, *flags)
    rig.finish(worker)
    assert (watch.wait(), json.loads(watch.out[-1])["finished"]) == (0, True)


def test_watch_ends_with_a_coordinator_that_stays_away(rig):
    address = rig.new_address()
    server = rig.serve(address)
    watch = rig.muster("status", "--watch", "--json", "--timeout=2s", address)
    watch.await_record(lambda _: True, 0)
    server.kill()
    assert (watch.wait(), "the job may have ended" in watch.log) == (1, True)


def test_a_name_stays_text(rig):
    address, log = rig.new_address(), rig.folder / "events"
    server = rig.serve(address, LONG_HEARTBEAT, "--event-log", log, "--allow=127.0.0.1")
    name = ODD_NAME + "\udcff"  # A byte that is no UTF-8.
    await_members(rig.by_hand(address, 0, 1, MUSTER_REPLICA_NAME=name), 1)
    manager = torchft.LighthouseClient(address, timedelta(seconds=100))
    manager.heartbeat(ODD_NAME)

    server.await_log("rank 0 connected")
    shown, as_json = (rig.ask("status", address, *flags)[1] for flags in ([], ["--json"]))
    metrics = fetch(address, "/metrics", Authorization=BEARER)[1]
    for text in (server.log, shown, as_json, metrics, log.read_text()):
        assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", text)
        assert not any(line.startswith(("\\x1b", "\\u001b")) for line in text.split("\n"))
    escaped = "'\\&\\x0a\\x1b[2J\\xc2\\x9b\\xe2\\x80\\xae}"
    assert (server.log.count(escaped), shown.count(escaped)) == (1, 2)
    assert metrics.count(escaped.replace("\\", "\\\\")) == 3
    status = json.loads(as_json)
    assert status["members"][0]["name"] == events_in(log)[0]["name"] == ODD_NAME + "\ufffd"
    assert status["torchft"][0]["name"] == ODD_NAME


def test_the_first_page_is_torchfts_while_only_torchft_uses_the_coordinator(rig):
    address = rig.new_address()
    rig.serve(address, LONG_HEARTBEAT, "--allow=127.0.0.1")
    assert "dashboard.js" in fetch(address, "/", Authorization=BEARER)[1]
    assert "No quorum yet" in fetch(address, "/status")[1]
    manager = torchft.LighthouseClient(address, timedelta(seconds=100))
    manager.heartbeat("replica")
    assert "<h1>Lighthouse" in fetch(address, "/", Authorization=BEARER)[1]
    assert "dashboard.js" in fetch(address, "/dashboard", Authorization=BEARER)[1]
    assert [fetch(address, path)[0] for path in ("/healthz", "/readyz", "/other")] == [
        200,
        200,
        404,
    ]
    assert fetch(address, "/metrics", "POST")[0] == 405


def test_a_log_that_cannot_be_written_costs_only_its_lines(rig):
    code, out, err = rig.ask("run", "-n1", "--event-log=/dev/full", "echo", "ran")
    assert (code, out, err.count("a log file is missing lines")) == (0, "ran", 1)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("muster d", "dashboard drain doctor"),
        ("muster run -n 2 --drill-", "--drill-interval --drill-seed"),
        ("muster run --restart ''", "failed all"),
        ("muster run --restart = a", "all"),
        ("muster bench all", "allreduce allgather all-to-all"),
        ("muster serve --state-dir /pro", "/proc"),
        ("muster run -- /pro", "/proc"),
    ],
)
def test_bash_completes(rig, typed, offered):
    script = rig.ask("completion", "bash")[1]
    ask = f"COMP_WORDS=({typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _muster"
    ask += '; echo "${COMPREPLY[@]}"'
    words = subprocess.check_output(["bash", "-c", f"{script}\n{ask}"], text=True).split()
    assert sorted(words) == sorted(offered.split())

"""Flags, variables and files that are past a limit."""

import gzip
import os
import struct

import pytest
from capped import COMMAND_CAP, GIB, MIB, sparse_file

RANKS = "1048576"
SERVE = ("serve", "--bind=127.0.0.1:0")


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("run -n 1025 true", "1024"),
        ("run -n 1024 --nnodes 1025 --node-rank 0 true", RANKS),
        ("serve --nodes 1048577", RANKS),
        ("serve --nodes 99999999999999999999", RANKS),
        ("serve --heartbeat-timeout 25h", "24h"),
        ("lighthouse --min_replicas 1048577", RANKS),
        ("bench allreduce -n 257", "256"),
    ],
)
def test_a_flag(rig, words, limit):
    command, *rest = words.split()
    place = {"run": ["--coordinator", rig.new_address()], "bench": []}.get(command, SERVE[1:])
    status, log = rig.refused(f"`muster {words}`", "muster", command, *place, *rest)
    assert (status, limit in log) == (2, True), log


def test_the_open_files_of_a_job(rig):
    what, limits = "`muster run -n 10`, with 113 open files", ["--nofile=113"]
    status, log = rig.refused(what, "muster", "run", "-n10", "true", limits=limits)
    assert (status, "needs 114 open files" in log) == (2, True), log


def test_a_variable(rig):
    place = {"MUSTER_COORDINATOR": rig.new_address(), "MUSTER_RANK": 0, "MUSTER_WORLD_SIZE": 2}
    many = ",".join(rig.new_address() for _ in range(17))
    for what, variables, limit in [
        ("a world of 2^20 + 1", {"MUSTER_WORLD_SIZE": 2**20 + 1}, RANKS),
        ("17 coordinators", {"MUSTER_COORDINATOR": many}, "16 addresses"),
    ]:
        status, log = rig.refused(f"Variables: {what}", "muster", "env", **place | variables)
        assert (status, limit in log) == (2, True), log


def test_a_certificate(rig, start):
    endless = rig.folder / "endless.pem"
    os.mkfifo(endless)
    start("sh", "-c", 'exec yes > "$0"', endless)
    for what, path in [
        ("4 MiB + 1", sparse_file(rig.folder / "long.pem", 4 * MIB + 1)),
        ("no end", endless),
    ]:
        flags = ("--tls-cert", path, "--tls-key", path)
        status, log = rig.refused(f"Files: a certificate of {what}", "muster", *SERVE, *flags)
        assert (status, "over 4 MiB" in log) == (2, True), log


@pytest.mark.parametrize(
    ("name", "most", "limit"), [("quorum", 64 * MIB, "64 MiB"), ("store", 32 * GIB, "32 GiB")]
)
def test_a_file_of_the_state_directory(rig, name, most, limit):
    path = sparse_file(rig.folder / name, most + 1)
    what = f"Files: a state directory's `{name}` of {limit} + 1"
    status, log = rig.refused(what, "muster", *SERVE, "--state-dir", rig.folder)
    assert (status, f"over {limit}" in log) == (1, True), log
    assert path.stat().st_size == most + 1


def test_a_journal_that_announces_too_much(rig):
    journal = b"\1muster-store\n" + struct.pack("<3Q", 2**62, 0, 0)
    (rig.folder / "store").write_bytes(journal)
    what = "Files: a journal that announces 2^62 bytes"
    status, log = rig.refused(what, "muster", *SERVE, "--state-dir", rig.folder)
    assert (status, "checksum is wrong at byte 14" in log) == (1, True), log
    assert (rig.folder / "store").read_bytes() == journal


def images(count, side=28):
    return struct.pack(">4I", 0x803, count, side, side)


@pytest.mark.parametrize(
    ("what", "content", "message"),
    [
        ("1,000,001 images", images(1_000_001), "1 to 1000000 are allowed"),
        ("2^32 - 1 images", images(2**32 - 1), "1 to 1000000 are allowed"),
        ("sides of 2^32 - 1", images(1, 2**32 - 1), "not 28"),
        ("1,000,000 images, and has none", images(1_000_000), "is truncated"),
        (
            "1 image, and has 1 GiB in gzip",
            gzip.compress(images(1)) + gzip.compress(bytes(MIB)) * 1024,
            "trailing data",
        ),
    ],
    ids=["past", "absurd", "sides", "overstated", "understated"],
)
def test_a_data_set(rig, what, content, message):
    (rig.folder / "train-images-idx3-ubyte").write_bytes(content)
    command = ("fashion-mnist", "--steps=1", "--data", rig.folder)
    cap = COMMAND_CAP + 32 * MIB
    status, log = rig.refused(f"Files: IDX that announces {what}", *command, cap=cap)
    assert (status, message in log) == (2, True), log


@pytest.mark.parametrize(
    ("what", "name", "size", "message"),
    [
        ("a manifest of 128 MiB + 1", "manifest.txt", 128 * MIB + 1, "limit of 128 MiB"),
        ("a safetensors file of 1 TiB", "state.safetensors", 1024 * GIB, "its manifest says"),
        ("safetensors that announces 2^62 bytes", "state.safetensors", 0, "checksum of its header"),
    ],
    ids=["manifest", "data", "header"],
)
def test_a_checkpoint(rig, what, name, size, message):
    for split in ("train", "t10k"):
        (rig.folder / f"{split}-images-idx3-ubyte").write_bytes(images(1) + bytes(28 * 28))
        (rig.folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2IB", 0x801, 1, 0))
    train = ("fashion-mnist", "--data", rig.folder, "--checkpoint-dir", rig.folder / "saved")
    for steps in (1, 2):
        assert rig.start(*train, "--steps", steps).wait() == 0
    older, newer = sorted(rig.folder.glob("saved/step-*"))
    if size:
        sparse_file(newer / name, size)
    else:
        with (newer / name).open("r+b") as file:
            file.write(struct.pack("<Q", 2**62))
    status, log = rig.refused(f"Files: {what}", *train, "--steps=2", cap=COMMAND_CAP + 32 * MIB)
    assert (status, message in log, older.name in log) == (0, True, True), log

import sys
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest

import muster

Moments = namedtuple("Moments", ["mean", "count"])


@pytest.fixture
def replica_of():
    with muster.CoordinationService(node_count=2, heartbeat_timeout=600) as service:
        yield lambda rank, state, **options: muster.Replica(
            state, coordinator=service.address, rank=rank, world_size=max(2, rank + 1), **options
        )


def add_up(step, total):
    gradient = np.array([sum(step.share(5))])
    step.allreduce(gradient)
    if step.commit():
        total += gradient


def test_replicas_start_from_one_state_and_share_each_step(replica_of, at_once):
    def train(rank):
        state = {"total": np.array([100 * rank]), "more": [np.full((2, 2), rank, "f2")]}
        with replica_of(rank, state) as replica:
            for step in replica.steps(3):
                add_up(step, state["total"])
        return state["total"].item(), state["more"][0].sum()

    assert at_once(train, range(2)) == [(30, 0)] * 2


def test_buffers_are_put_back_on_a_retry_and_made_equal_on_a_commit(replica_of, at_once):
    def train(rank):
        mean, starts = np.zeros(3, "f4"), []
        for step in replica_of(rank, {"mean": mean}, buffers=["mean"], hash_interval=1).steps(3):
            starts.append((step.number, mean[0].item()))
            mean += 1 + rank
            step.allreduce(np.zeros(1))  # So that both have begun the attempt that is vetoed.
            if rank == 1 and len(starts) == 2:
                step.veto("once")
            elif rank == 1 and step.number == 2:
                step.skip()
            else:
                step.commit()
        return starts, mean.tolist()

    assert at_once(train, range(2)) == [([(0, 0), (1, 1), (1, 1), (2, 2)], [2, 2, 2])] * 2


def test_callbacks_carry_a_state_that_the_healer_does_not_have_yet(replica_of, at_once):
    grown = {
        "moments": {0: np.ones((2, 3), "f4"), 1: np.zeros((0, 2), "i2")},
        "phases": [np.full((2, 1), 1j, "c8"), np.complex128(2 - 1j)],
        "groups": [OrderedDict(b=(0.9, None), a=b"\xff")],
        "count": Moments(np.int32(7), {"z": 1, "a": 2}),
    }

    def train(rank):
        holder = [grown if rank == 0 else {"moments": {}, "count": Moments(0, 0)}]
        state = (lambda: holder[0], lambda loaded: holder.insert(0, loaded))
        for step in replica_of(rank, state, hash_interval=1).steps(2):
            assert step.commit()
        return holder

    source, healer = at_once(train, range(2))
    assert (len(source), len(healer)) == (1, 2)
    np.testing.assert_equal(healer[0], grown)
    assert repr(healer[0]["groups"]) == repr(grown["groups"])
    assert repr(healer[0]["count"]) == repr(grown["count"])
    assert list(healer[0]) == list(grown)
    assert type(healer[0]["count"]) is Moments
    assert healer[0]["moments"][0].flags.writeable


@pytest.mark.parametrize("callbacks", [False, True])
@pytest.mark.parametrize(
    ("other", "text"),
    [
        ({"v": np.zeros((2, 3))}, "v"),
        ({"w": np.zeros((3, 2, 1))}, "3.{1,2}2"),
        ({"w": np.zeros((2, 3), "i8")}, "i(nt)?64"),
    ],
)
def test_a_mismatch_of_names_shapes_or_types_raises(replica_of, at_once, other, text, callbacks):
    def train(rank):
        arrays = other if rank == 1 else {"w": np.zeros((2, 3))}
        replica = replica_of(rank, (lambda: arrays, print) if callbacks else arrays)
        if rank == 0:
            return [step.commit() for step in replica.steps(1)]
        with pytest.raises(RuntimeError, match=f"does not match.*{text}"):
            next(replica.steps(1))
        return None

    assert at_once(train, range(2))[0][-1]


@pytest.mark.parametrize("how", ["break", "raise", "leave", "load"])
def test_one_replica_may_go_and_the_other_finishes(replica_of, at_once, how):
    def quit_early():
        total = np.array([0])
        state = (lambda: {"total": total}, lambda _: 1 / 0) if how == "load" else {"total": total}
        replica = replica_of(1, state)
        steps = replica.steps(4)
        for step in steps:
            add_up(step, total)
            if how == "raise":
                raise ZeroDivisionError
            if how == "break":
                break
            assert replica.leave()
        return steps  # Still held, so its going is not a destructor's doing.

    def train(rank):
        if rank == 0:
            total = np.array([0])
            state = (lambda: {"total": total}, print) if how == "load" else {"total": total}
            for step in replica_of(0, state).steps(4):
                add_up(step, total)
            return total.item()
        if how in ("break", "leave"):
            return quit_early()
        with pytest.raises(ZeroDivisionError) as caught:
            quit_early()
        return caught

    assert at_once(train, range(2))[0] == 40


def test_a_latecomer_is_told_that_the_job_has_finished(replica_of, at_once):
    def train(rank):
        with replica_of(rank, {"w": np.zeros(1)}) as replica:
            return [step.commit() for step in replica.steps(1)]

    at_once(train, range(2))
    with pytest.raises(muster.JobFinished):
        train(2)


def test_misuse_raises():
    with pytest.raises(RuntimeError, match="step 0 was not ended"):
        list(muster.Replica({}).steps(2))
    for step in muster.Replica({}).steps(1):
        step.commit()
        with pytest.raises(RuntimeError, match="after step 0 had ended"):
            step.allreduce(np.zeros(1))

    finished = muster.Replica({})
    assert [step.commit() for step in finished.steps(1)] == [True]
    with pytest.raises(RuntimeError, match="whole job"):
        next(finished.steps(1))
    with pytest.raises(TypeError, match="save"):
        next(muster.Replica((object, print)).steps(1))

    nested = {"layer": {"w": np.zeros(1)}}
    with pytest.raises(RuntimeError, match="'layer/w' was replaced"):
        for step in muster.Replica(nested).steps(2):
            step.commit()
            nested["layer"]["w"] = nested["layer"]["w"] + 1

    weights = np.zeros(4)
    for state, options, kind, text in [
        ([weights], {}, TypeError, "dict of arrays"),
        ({"rate": 0.1}, {}, TypeError, '"rate" is of type float'),
        ({"a": weights, "b": weights[1:]}, {}, ValueError, "shares memory"),
        ({"a": weights[::2]}, {"buffers": ["a"]}, ValueError, '"a" is not contiguous'),
        ({"a": weights}, {"buffers": ["b"]}, ValueError, "'b'"),
    ]:
        with pytest.raises(kind, match=text):
            muster.Replica(state, **options)


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda state: state.update(w=state["w"].copy()), "w"),
        (lambda state: state.update(z=state.pop("w")), "w"),
        (lambda state: state.update(z=np.zeros(1)), "z"),
        (lambda state: state.pop("w"), "w"),
        (lambda state: state["more"].pop(), "more/1/0/v"),
        (lambda state: state["more"].append(np.zeros(1)), "more/2"),
        (lambda state: state["more"].reverse(), "more/0"),
        (lambda state: state["more"][1][0].update(v=np.zeros(1)), "more/1/0/v"),
    ],
)
def test_a_change_to_any_container_is_noticed_unless_it_has_the_same_arrays(kind, change, name):
    state = kind(more=[np.zeros(1), (kind(v=np.zeros(1)),)], w=np.zeros(1))
    with pytest.raises(RuntimeError, match=f"'{name}' was replaced, added or removed"):
        for step in muster.Replica(state).steps(3):
            if step.number == 1:
                state["more"] = list(state.pop("more"))
            elif step.number == 2:
                change(state)
            step.commit()
    assert step.number == 2


def test_a_step_makes_no_python_call_for_each_array():
    def calls_in_a_step(count):
        state, calls = {index: [np.zeros(1)] for index in range(count)}, []
        for step in muster.Replica(state).steps(3):
            sys.setprofile((lambda *call: calls.append(call)) if step.number == 1 else None)
            step.commit()
        return len(calls)

    assert 0 < calls_in_a_step(1) == calls_in_a_step(100)


def test_a_checkpoint_is_read_with_no_job(tmp_path):
    weights = np.zeros(3)
    folder = tmp_path / "my runs"
    for step in muster.Replica({"w": weights}, checkpoint_dir=folder, checkpoint_every=2).steps(3):
        if step.commit():
            weights += 1
    older, newest = sorted(folder.glob("step-*"))

    def read(path):
        step, state = muster.load_checkpoint(path)
        return step, state["w"].tolist()

    assert read(folder) == read(f"{newest}/") == (3, [3, 3, 3])
    assert read(older / "state.safetensors") == (2, [2, 2, 2])
    data = newest / "state.safetensors"
    data.write_bytes(data.read_bytes()[:-1] + b"x")
    assert read(folder) == (2, [2, 2, 2])
    with pytest.raises(muster.MusterError, match="checksum"):
        read(newest)
    with pytest.raises(ValueError, match="there is no checkpoint in"):
        read(tmp_path / "elsewhere")


def test_a_service_that_gets_an_earlier_ones_port_is_a_new_job(start, build):
    used = set()
    for _ in range(3000):
        with muster.CoordinationService() as service:
            place = {"coordinator": service.address, "rank": 0, "world_size": 1}
            with muster.Replica({}, **place) as replica:
                assert [step.commit() for step in replica.steps(1)] == [True]
            if service.address in used:
                status = start(build / "bin/muster", "status", "--json", service.address).output()
                assert '"stage":1' in status
                return
            used.add(service.address)
    pytest.skip("the kernel gave no port twice")

import pickle
import queue
from dataclasses import dataclass
from datetime import timedelta

import pytest

import muster


@dataclass
class Site:
    name: str = "site"

    def read(self, environment):
        if "SITE_RANK" not in environment:
            return None
        return muster.Reading(int(environment["SITE_RANK"]), 8, host="head", port=7000)


def test_a_process_has_one_job_at_a_time():
    job = muster.init(local_device_ids=[2, 3])
    assert muster.is_initialized()
    assert (job.rank, job.world_size, job.local_device_ids) == (0, 1, (2, 3))
    assert repr(job) == "<muster.Job rank 0 of 1, launcher none>"
    with pytest.raises(RuntimeError, match="already"):
        muster.init()
    with pytest.raises(TypeError, match="cannot be copied"):
        pickle.dumps(job)

    muster.shutdown()
    muster.shutdown()
    assert not muster.is_initialized()
    with pytest.raises(RuntimeError, match="shut down"):
        job.store.set("key", "value")
    with pytest.raises(RuntimeError, match="closed"):
        job.barrier("late")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"rank": "0"}, "rank"),
        ({"rank": 2**40}, "rank"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"launcher": "lsf"}, "slurm"),
        ({"hosting": "here"}, "hosted"),
        ({"coordinator": "head", "world_size": 2, "rank": 1}, "head"),
    ],
)
def test_a_bad_option_is_named(options, text):
    with pytest.raises(muster.InvalidArgumentError, match=text):
        muster.init(**options)
    assert not muster.is_initialized()


def test_detectors_can_be_added_and_arguments_win():
    detectors = [Site(), *muster.default_detectors()]
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "head", "MASTER_PORT": "29500"}
    assert muster.detect(torchrun, detectors=detectors).sources["rank"] == ["RANK"]

    found = muster.detect({**torchrun, "SITE_RANK": "5"}, detectors=detectors, world_size=6)
    assert found == muster.Placement("site", 5, 6, 0, "head:7000", found.sources, [], ["torchrun"])
    with pytest.raises(ValueError, match="RANK"):
        muster.detect({**torchrun, "RANK": "one"})


def test_clients_share_barriers_and_hear_of_a_failure(at_once):
    failures = queue.Queue()
    with muster.CoordinationService(node_count=2) as service:
        first = muster.CoordinationClient(service.address, 0, on_failure=failures.put)
        second = muster.CoordinationClient(service.address, 1)
        at_once(muster.CoordinationClient.connect, [first, second])
        answers = at_once(lambda client: client.live_nodes(), [first, second])
        assert answers[0] == answers[1]
        assert list(answers[0]) == [0, 1]
        first.barrier("own", nodes=[0])
        with pytest.raises(TimeoutError, match="rank 1 did not reach"):
            first.barrier("both", 0.01)
        with pytest.raises(TimeoutError, match="within 20ms"):
            first.barrier("in a timedelta", timedelta(milliseconds=20))

        with pytest.raises(ZeroDivisionError), second:
            raise ZeroDivisionError
        assert "rank 1 failed" in str(failures.get())
        with pytest.raises(RuntimeError, match="rank 1 failed"):
            first.check()
        first.close()


def test_a_store_keeps_its_client():
    def connect(address):
        client = muster.CoordinationClient(address, 0)
        client.connect()
        return client.store.with_prefix("kept")

    with muster.CoordinationService() as service:
        assert connect(service.address).add("n") == 1


def test_errors_survive_a_pickle():
    with muster.init() as job, pytest.raises(TimeoutError) as caught:
        job.store.get("absent", 0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.code) == (
        muster.DeadlineError,
        str(caught.value),
        "DEADLINE_EXCEEDED",
    )

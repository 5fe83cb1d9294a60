"""One rank of three, which compares `muster.torch.Store` with torch's `TCPStore`."""

import json
from datetime import timedelta

import pytest
import torch.distributed as dist

import muster.torch

BRIEF = timedelta(milliseconds=10)
JOB = muster.init()


def key_calls(store):
    store.set("a/b", "1")
    store.append("a/b", "2")
    found = [store.get("a/b"), store.add("n", 2), store.add("n", 3), store.get("n")]
    found += [
        store.compare_set("c", *pair) for pair in (("x", "y"), ("", "y"), ("x", "z"), ("y", "z"))
    ]
    found += [store.check(["a/b", "c"]), store.check(["a"]), store.multi_get(["c", "n"])]
    found += [store.delete_key("c"), store.delete_key("c")]
    with pytest.raises(dist.DistStoreError):
        store.wait(["c"], BRIEF)
    return found


def queue_calls(store):
    found = [store.queue_len("q"), store.check(["q"])]
    for value in ("first", "", b"-"):
        store.queue_push("q", value)
    store.queue_push("q/0", "another queue's")
    store.wait(["q"])
    found += [store.queue_len("q"), store.check(["q"])]
    found += [store.queue_pop("q"), store.queue_pop("q", block=False), store.queue_pop("q")]
    found += [store.queue_len("q"), store.check(["q"]), store.queue_pop("q/0")]
    with pytest.raises(dist.QueueEmptyError):
        store.queue_pop("q", block=False)
    with pytest.raises(dist.DistStoreError):
        store.wait(["q"], BRIEF)
    store.set_timeout(BRIEF)
    with pytest.raises(dist.DistStoreError):
        store.queue_pop("q")
    return found


def each_item_reaches_one_consumer_in_order():
    store, count = muster.torch.Store(directory="shared"), 40
    for number in range(count):
        store.queue_push("work", json.dumps([JOB.rank, number]))
    own = [json.loads(store.queue_pop("work")) for _ in range(count)]
    for rank in range(3):
        numbers = [number for producer, number in own if producer == rank]
        assert numbers == sorted(numbers)
    store.set(f"taken/{JOB.rank}", json.dumps(own))
    parts = store.multi_get([f"taken/{rank}" for rank in range(3)])
    taken = sorted(item for part in parts for item in json.loads(part))
    assert taken == [[rank, number] for rank in range(3) for number in range(count)]
    assert store.queue_len("work") == 0


def a_producer_that_dies_in_a_push_holds_up_nobody():
    store = muster.torch.Store(directory=f"death/{JOB.rank}")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(muster.Store, "compare_and_set", lambda *_: 1 / 0)
        store.queue_push("work", "lost")
    store.queue_push("work", "next")
    assert (store.queue_pop("work", block=False), store.queue_len("work")) == (b"next", 0)


def torchs_own():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


assert key_calls(dist.PrefixStore(str(JOB.rank), muster.torch.Store())) == key_calls(torchs_own())
assert queue_calls(muster.torch.Store(directory=str(JOB.rank))) == queue_calls(torchs_own())
each_item_reaches_one_consumer_in_order()
a_producer_that_dies_in_a_push_holds_up_nobody()
print("agreed", flush=True)

"""How gradients and buffers are averaged on GPUs. It runs on the stand-in, with three of them."""

import contextlib
import gc
import select
import threading

import pytest
import torch
from torch import nn

import muster
import stand_in
import streams
from members import HANG_SECONDS, await_true, on_gpus
from muster.torch import Replica, _gossip_store, _group_plane, _process_group
from muster.torch._backend_tensors import Operands
from muster.torch._buffers import Buffers
from muster.torch._plane_choice import data_plane
from muster.torch._world.gradients import Gradients as AdapterGradients

MIB = 1 << 20
SLOW = 0.03  # Seconds, in which the host gets far ahead of a stream.
pytestmark = pytest.mark.usefixtures("idle_stand_in")
both_planes = pytest.mark.parametrize("backend", ["auto", "muster"])


class CrashError(Exception):
    pass


@contextlib.contextmanager
def replica_that_may_crash(*objects, **options):
    with contextlib.suppress(CrashError), Replica(*objects, **options) as replica:
        yield replica


def weights(count=4, size=streams.SIZE, device="cuda"):
    return nn.ParameterList(torch.ones(size, device=device) for _ in range(count))


def with_buffer(model):
    model.register_buffer("statistic", torch.zeros(4, device="cuda"))
    return model


def backward(model, factor):
    sum((each * factor).sum() for each in model).backward()


def run_step(step, model):
    """Each element of the mean gradient is the step's number plus 2."""
    for index in step.micro_batches(3):
        backward(model, step.number + index + 1.0)


def values(model):
    return {round(x, 2) for each in model for x in each.grad.cpu().unique().tolist()}


def counts_of_a_step(count, make, body=run_step, **options):
    """Of all members together, from the start of a healthy step to the end of its commit."""
    found = []
    meet = threading.Barrier(count, lambda: (found.append(stand_in.counters()), stand_in.reset()))

    def program(rank, options):
        with Replica(model := make(rank), **options) as replica:
            for step in replica.steps(4):
                body(step, model)
                assert step.commit()
                meet.wait(HANG_SECONDS)
            return values(model.parameters())

    means = on_gpus(count, program, **options)
    assert all(each == means[0] for each in means)
    return found[2], means[0]


def give_the_host_cause_to_wait(step):
    if step.number == 2:
        stand_in.delay(1.0)


# Which data plane a job gets.


def test_a_model_on_one_gpu_uses_nccl_and_waits_for_its_device_once():
    def body(step, model):
        for index in step.micro_batches(2):
            backward(model, step.number + index + 1.5)
            give_the_host_cause_to_wait(step)

    counts, mean = counts_of_a_step(2, lambda _: weights(), body, bucket_bytes=1)
    assert (mean, counts.collectives, counts.copies) == ({5}, 2 * 4, [])
    assert counts.host_waits == 2  # One for each member.


@pytest.mark.parametrize(
    ("devices", "options", "warning"),
    [
        (["cuda", "cuda"], {"backend": "muster"}, None),
        (["cuda", "cuda"], {"exact": True}, None),
        (["cuda", "cuda"], {"quantized": True}, None),
        (["cuda:2", "cuda:2"], {}, "several members share a GPU"),
        (["cuda", "cpu"], {}, "a member's model is not on one GPU"),
    ],
)
def test_the_links_serve_what_nccl_cannot(devices, options, warning, caplog):
    counts, mean = counts_of_a_step(2, lambda rank: weights(device=devices[rank]), **options)
    assert (mean, counts.collectives, counts.communicators) == ({5}, 0, 0)
    assert caplog.text.count("through host memory") == bool(warning)
    assert (warning or "") in caplog.text


def test_the_backend_is_chosen_for_where_the_model_is_when_the_loop_begins():
    def program(_, options):
        with Replica(model := weights(device="cuda:2"), **options) as replica:
            model.cuda()
            for step in replica.steps(1):
                run_step(step, model)
                assert step.commit()
            return values(model)

    assert (on_gpus(2, program), stand_in.counters().collectives > 0) == ([{2}] * 2, True)


def test_the_links_take_over_if_nccl_cannot_connect(monkeypatch, caplog):
    monkeypatch.setenv("NCCL_NET", "none")
    counts, mean = counts_of_a_step(2, lambda _: weights())
    assert (mean, counts.collectives) == ({5}, 0)
    assert "not NCCL, as the process group failed" in caplog.text


def test_a_job_that_asks_for_nccl_fails_if_that_cannot_connect(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "none")

    def program(_, options):
        with Replica(model := weights(), backend="nccl", **options) as replica:
            for step in replica.steps(1):
                run_step(step, model)
                assert not step.commit()

    with pytest.raises(muster.MusterError, match="the process group failed"):
        on_gpus(1, program)


def test_a_new_member_replays_steps_while_the_others_train_and_all_then_use_nccl():
    def train(options, drops_out):
        """Returns how many steps it has replayed, or None if it has dropped out."""
        model, replayed, collectives = weights(), 0, None
        ballast = nn.ParameterList([nn.Parameter(torch.rand(32 * MIB), requires_grad=False)])
        with replica_that_may_crash(model, ballast, **options) as replica:
            for step in replica.steps(10**6):
                if step.number and not step.learner and drops_out(replayed):
                    raise CrashError
                run_step(step, model)
                if not step.commit():
                    continue
                assert values(model) == {step.number + 2}
                replayed += step.learner
                if replayed and not step.learner:
                    collectives = collectives or stand_in.counters().collectives
                    if stand_in.counters().collectives > collectives + 9:
                        step.stop()
                if has_given_up.is_set():
                    step.stop()
                stand_in.delay(SLOW)
            return replayed
        return None

    def program(rank, options):
        # No step is replayed for a state that happens to arrive at once.
        for _ in range(5):
            if (replayed := train(options, lambda count: rank == 2 and not count)) is not None:
                return replayed
        has_given_up.set()
        return 0

    has_given_up = threading.Event()
    assert on_gpus(3, program)[2] > 0


# Streams and devices.


@both_planes
@pytest.mark.parametrize("case", [streams.side_streams, streams.other_stream])
def test_a_bucket_is_reduced_after_every_stream_that_wrote_it(case, backend):
    on_gpus(2, lambda _, options: case(options), backend=backend)


@both_planes
@pytest.mark.parametrize("slow", ["to_host", "to_device", "collectives"])
def test_the_mean_is_used_only_once_it_has_arrived(slow, backend):
    def program(_, options):
        model = weights(4)

        def loss_of(factor):
            if factor >= 4:  # Not for the first step's many copies.
                stand_in.set_latency(**{slow: SLOW})
            return sum((each * factor).sum() for each in model)

        streams.train(model, loss_of, 3, options)

    on_gpus(2, program, backend=backend)


def test_the_hooks_of_two_devices_take_turns(caplog):
    stand_in.set_latency(operators=1e-5)
    on_gpus(1, lambda _, options: streams.two_devices(options, "cuda:1"))
    assert (stand_in.counters().collectives, caplog.text) == (0, "")


def test_a_result_of_the_distributed_backend_is_written_after_its_streams_work():
    output, operands = torch.zeros(1, device="cuda"), Operands()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stand_in.delay(SLOW)
        output.fill_(1)
        operands.write(output).fill_(2)
    operands.finish()
    torch.cuda.synchronize()
    assert output.item() == 2


def test_staging_has_its_own_streams_and_overlaps_both_ways(monkeypatch):
    copied_back = []  # When each reduction that the host waits for begins.
    allreduce = muster.Step.allreduce

    def note(step, array, *args, **kwargs):
        if isinstance(array, torch.Tensor) and step.number == 2:
            copied_back.append(len(stand_in.counters().copies_to_device))
        allreduce(step, array, *args, **kwargs)

    def body(step, model):
        def in_last_hook(_):
            assert len(stand_in.counters().copies_to_host) == 3 or step.number != 2

        # The first two copies have then arrived when the third begins, and that one may have.
        arrive = model[1].register_hook(lambda _: torch.cuda.synchronize())
        with arrive, model[0].register_hook(in_last_hook):
            backward(model, 1.0)

    monkeypatch.setattr(muster.Step, "allreduce", note)
    counts, _ = counts_of_a_step(1, lambda _: weights(), body, backend="muster", bucket_bytes=1)
    out, back = (
        {each.stream for each in copies}
        for copies in (counts.copies_to_host, counts.copies_to_device)
    )
    assert (len(out), len(back), len(out | back | {0})) == (1, 1, 3)
    assert [each.pinned for each in counts.copies] == [True] * 8
    assert copied_back in ([3], [2, 3])


def test_staging_pins_little_more_than_the_gradients_take():
    gc.collect()
    torch._C._host_emptyCache()
    before, size = stand_in.counters().pinned_bytes, 9 * MIB // 8
    counts, _ = counts_of_a_step(
        1, lambda _: weights(7, size // 4), backend="muster", bucket_bytes=MIB
    )
    assert 7 * size <= counts.pinned_bytes - before < 1.35 * 7 * size


# Buffers.


def batch_norms(_):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.BatchNorm1d(8) for _ in range(5))).cuda()


def test_buffers_cost_each_member_one_copy_and_no_further_wait():
    def body(step, model):
        for _ in step.micro_batches(2):
            model(torch.eye(8, device="cuda")).sum().backward()
            give_the_host_cause_to_wait(step)

    counts, _ = counts_of_a_step(2, batch_norms, body)
    # A byte tells the device whether its reductions were aborted.
    copies = sorted((each.direction, each.pinned) for each in counts.copies if each.bytes > 1)
    assert copies == [("to_device", True), ("to_host", True)]
    assert counts.host_waits == 2


@both_planes
@pytest.mark.parametrize("slow", ["to_host", "to_device"])
def test_all_get_the_first_members_buffers_as_they_are_at_the_vote(slow, backend):
    def program(rank, options):
        model, seen = with_buffer(weights(1)), []
        with Replica(model, **options) as replica:
            for step in replica.steps(3):
                run_step(step, model)
                model.statistic.data += 1 + rank
                assert step.commit()
                seen.append(model.statistic.clone())
        return [each[0].item() for each in seen]

    stand_in.set_latency(**{slow: SLOW})
    assert on_gpus(2, program, backend=backend) == [[1, 2, 3]] * 2


def test_a_save_on_another_stream_gets_the_buffers_of_the_last_commit():
    model = with_buffer(nn.Module())
    buffers = Buffers({(model, "statistic"): "statistic"}, [model.statistic.device], exact=False)
    stand_in.delay(SLOW)
    model.statistic.fill_(7)
    buffers.remember()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert buffers.stand_ins()[id(model.statistic)].tolist() == [7] * 4


# Failures.


def outlive(model, body, victim=1, **options):
    """What `body` returns in the attempts at step 1, in which the other member drops out."""
    entered = threading.Event()

    def program(rank, options):
        own, results = model(), []
        with replica_that_may_crash(own, bucket_bytes=1, **options) as replica:
            for step in replica.steps(2):
                if step.number == 0:
                    run_step(step, own)
                    assert step.commit()
                elif rank == victim:
                    assert entered.wait(HANG_SECONDS)
                    raise CrashError
                else:
                    results.append(body(step, own, entered.set))
        return results

    return on_gpus(2, program, **options)[1 - victim]


def test_the_group_stays_on_its_device_when_the_members_are_renumbered():
    def body(step, model, drop_peer):
        drop_peer()
        run_step(step, model)
        return step.commit() and (step.member_index, values(model))

    assert outlive(weights, body, victim=0, backend="nccl")[-1] == (0, {3})


def test_a_survivor_that_waits_for_its_device_is_released():
    def body(step, model, drop_peer):
        backward(model, 1.0)
        drop_peer()
        torch.cuda.synchronize()
        return step.commit()

    assert outlive(weights, body) == [False, True]


@both_planes
def test_work_is_kept_if_a_peer_is_lost_before_the_last_backward_pass(backend):
    def body(step, model, drop_peer):
        done = []
        for index in step.micro_batches(4):
            drop_peer()
            if not done:  # Unlike `step.failed`, this tells the replica nothing.
                with open(step._handle("test").open_quorum_end(), "rb") as end:
                    assert select.select([end], [], [], HANG_SECONDS)[0]
            backward(model, float(index))
            done.append(index)
        return done, step.commit(), values(model)

    assert outlive(weights, body, backend=backend) == [([0, 1, 2, 3], True, {1.5})]


def test_a_member_that_drops_its_kept_work_stays_in_step_with_one_that_has_vetoed():
    def program(rank, options):
        outcomes = []
        with Replica(model := weights(), **options) as replica:
            for attempt, step in enumerate(replica.steps(1)):
                if (rank, attempt) == (1, 0):
                    assert entered.wait(HANG_SECONDS)
                    step.veto("a test")
                    continue
                for _ in step.micro_batches(2):
                    entered.set()
                    await_true(lambda: attempt or step.failed)  # noqa: B023
                    backward(model, 1.0)
                outcomes.append(step.commit())
        return outcomes

    entered = threading.Event()
    assert on_gpus(2, program) == [[False, True], [True]]


def test_an_aborted_reduction_cannot_spoil_the_next_attempt():
    def program(rank, options):
        with Replica(model := weights(2), bucket_bytes=1, **options) as replica:
            for attempt, step in enumerate(replica.steps(1)):
                backward(model, 1.0 + rank)
                if attempt == 0:  # The first bucket's reduction is still queued.
                    meet.wait(HANG_SECONDS)
                    step.veto("a test")
                else:
                    assert step.commit()
            return values(model)

    meet = threading.Barrier(2, stand_in.set_latency)
    stand_in.set_latency(collectives=0.5)
    assert on_gpus(2, program) == [{1.5}] * 2


@pytest.fixture
def stall_rank_1(monkeypatch):
    """Once this is called, rank 1's reductions do not reach NCCL, and have that error."""
    start = _process_group.QuorumGroup.start_allreduce

    def stall(error=None):
        def start_unless_on_rank_1(group, tensor):
            if tensor.device.index == 1:
                group.error = error
            else:
                start(group, tensor)

        monkeypatch.setattr(_process_group.QuorumGroup, "start_allreduce", start_unless_on_rank_1)

    return stall


def test_gradients_are_zeros_if_a_peer_is_lost_while_the_device_still_reduces(stall_rank_1):
    """With buffers, the host does not wait for the device until the vote."""

    def program(rank, options):
        model, seen = with_buffer(weights(1)), []
        with replica_that_may_crash(model, **options) as replica:
            for step in replica.steps(3):
                if (rank, step.number) == (1, 2):
                    stall_rank_1()
                run_step(step, model)
                if (rank, step.number) == (1, 2):
                    assert reduced.wait(HANG_SECONDS)
                    raise CrashError
                if step.number == 2:
                    reduced.set()
                seen.append((values(model), step.commit()))
        return seen

    reduced = threading.Event()
    assert on_gpus(2, program)[0][1:] == [({3}, True), ({0}, False), ({4}, True)]


def test_an_abort_after_a_commit_leaves_that_steps_gradients_alone():
    def program(_, options):
        seen = []
        with Replica(model := with_buffer(weights(1)), **options) as replica:
            for attempt, step in enumerate(replica.steps(3)):
                if attempt == 2:
                    step.veto("this aborts the group")
                    continue
                stand_in.set_latency(to_device=0.5 * (attempt == 1))
                run_step(step, model)
                assert step.commit()
                seen.append(model[0].grad.clone())
        return [each[0].item() for each in seen]

    assert on_gpus(1, program) == [pytest.approx([2, 3, 4])]


@both_planes
def test_a_new_quorum_takes_no_second_set_of_buckets(backend):
    def program(_, options):
        seen, model = set(), weights(8, MIB // 4)
        with Replica(model, bucket_bytes=MIB, **options) as replica:
            for attempt, step in enumerate(replica.steps(3)):
                run_step(step, model)
                seen.add(tuple(each.grad.data_ptr() for each in model))
                if attempt == 1:
                    peak = torch.cuda.max_memory_allocated()
                    step.veto("a test")
                else:
                    assert step.commit()
        return len(seen), torch.cuda.max_memory_allocated() - peak < MIB

    torch.cuda.reset_peak_memory_stats()
    assert on_gpus(1, program, backend=backend) == [(1, True)]


def test_torch_reconfigures_one_backend_if_it_can(monkeypatch):
    made, make = [], _process_group._nccl_backend

    def program(_, options):
        with Replica(model := weights(), **options) as replica:
            for attempt, step in enumerate(replica.steps(1)):
                run_step(step, model)
                step.veto("a test") if attempt < 2 else step.commit()
            return values(model)

    monkeypatch.setattr(_process_group, "_nccl_backend", lambda *a: made.append(1) or make(*a))
    assert on_gpus(2, program) == [{2}] * 2
    assert len(made) == (2 if hasattr(torch.distributed, "ProcessGroupNCCL2") else 6)
    await_true(lambda: stand_in.counters().communicators == 0)


@pytest.fixture
def late_peer(monkeypatch):
    """Call it with a function, which then holds rank 1 up just before it would call NCCL."""
    get = _gossip_store.GossipStore.get

    def use(hold):
        def held_get(store, key):
            value = get(store, key)
            if torch.cuda.current_device() == 1 and not key.startswith("member/"):
                hold(store)
            return value

        monkeypatch.setattr(_gossip_store.GossipStore, "get", held_get)

    monkeypatch.setattr(_group_plane, "_FIRST_CONNECT_SECONDS", 1.0)
    return use


def test_a_group_that_is_connecting_ends_with_its_quorum(late_peer, monkeypatch):
    is_stuck, spread = threading.Event(), _gossip_store.GossipStore.spread

    def never_connect(store):
        await_true(lambda: stand_in.counters().communicators)  # Rank 0 is inside NCCL.
        is_stuck.set()
        store.wait(["no such key"])

    def spread_or_die(store, step):
        if is_stuck.is_set() and torch.cuda.current_device() == 1:
            raise CrashError
        spread(store, step)

    def program(_, options):
        with replica_that_may_crash(model := weights(), **options) as replica:
            for step in replica.steps(1):
                run_step(step, model)
                step.commit()
            return values(model)

    late_peer(never_connect)
    monkeypatch.setattr(_gossip_store.GossipStore, "spread", spread_or_die)
    assert on_gpus(2, program) == [{2}, None]
    assert stand_in.counters().collectives  # The survivor has had a new group.
    await_true(lambda: stand_in.counters().communicators == 0)


@pytest.mark.skipif(
    not hasattr(torch.distributed, "ProcessGroupNCCL2"), reason="connecting has no short limit"
)
def test_a_group_that_is_slow_to_connect_gets_more_time(late_peer):
    stores = []

    def miss_the_first(store):
        stores.append(store)
        if len(stores) == 1:
            store.wait(["no such key"])

    late_peer(miss_the_first)
    counts, mean = counts_of_a_step(2, lambda _: weights())
    assert (mean, len(stores), counts.collectives) == ({5}, 2, 2)


def test_the_links_take_over_if_nccl_never_connects(late_peer, caplog):
    late_peer(lambda store: store.wait(["no such key"]))
    counts, mean = counts_of_a_step(2, lambda _: weights(), collective_timeout=1)
    assert (mean, counts.collectives) == ({5}, 0)
    assert "not NCCL, as the process group failed" in caplog.text


def test_an_adapter_repeats_on_the_links_what_nccl_has_failed_to_reduce(stall_rank_1, caplog):
    def program(rank, options):
        model = weights()
        plane = data_plane("auto", [model[0].device], options, has_learners=False)
        gradients = AdapterGradients([model], 2, plane)
        with muster.Replica({}, **options) as replica, contextlib.closing(gradients):
            for step in replica.steps(1):
                gradients.enter(step)
                gradients.before_backward(step)
                backward(model, 1.0 + rank)
                assert gradients.hand_out([gradients.reduce(step)])
                assert step.commit()
        return values(model)

    stall_rank_1(RuntimeError("a broken cable"))
    assert on_gpus(2, program) == [{1.5}] * 2
    assert "a broken cable" in caplog.text

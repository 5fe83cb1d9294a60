"""Every call on arrays, blocking and in the background, against NumPy."""

import functools
import mmap

import numpy as np
import pytest

import muster

SIZE = 3
NUMBERS = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
FOLDS = {
    "sum": np.add,
    "average": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


class Started:
    """Makes a communicator's calls in the background, and waits for each."""

    def __init__(self, own):
        self.own = own

    def __getattr__(self, name):
        return lambda *given, **named: getattr(self.own.start, name)(*given, **named).wait()


@pytest.fixture(params=[lambda own: own, Started], ids=["blocking", "started"])
def on_all(request, world, at_once):
    """Runs `body(calls, rank)` on each rank."""
    ranks = world(SIZE)
    return lambda body: at_once(lambda own: body(request.param(own), own.rank), ranks)


def unwritable(values, folder):
    """In pages that the process could not write if it tried."""
    values.tofile(folder / "values")
    with (folder / "values").open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), values.dtype)


def inputs(dtype, count):
    """A read-only row for each rank. Integers cover their range, so that sums wrap."""
    random = np.random.default_rng(7)
    if np.dtype(dtype).kind == "f":
        rows = (random.normal(size=(SIZE, count)) * 2.0 ** random.integers(-4, 4, count)).astype(
            dtype
        )
    elif np.dtype(dtype).kind == "b":
        rows = random.random((SIZE, count)) < 0.5
    else:
        rows = np.frombuffer(random.bytes(SIZE * count * np.dtype(dtype).itemsize), dtype)
    rows = rows.reshape(SIZE, count)
    rows.flags.writeable = False
    return rows


def folded(rows, op):
    """Chunk c starts from rank c's value. Floats of 16 bits are rounded once."""
    chunks = np.array_split(rows.astype("f4") if rows.dtype == "f2" else rows, SIZE, axis=1)
    result = np.concatenate(
        [functools.reduce(FOLDS[op], np.roll(chunk, -c, axis=0)) for c, chunk in enumerate(chunks)]
    )
    if op == "average":
        is_float = rows.dtype.kind == "f"
        result = result / SIZE if is_float else (result - np.fmod(result, SIZE)) // SIZE
    return result.astype(rows.dtype)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_reductions_give_the_bits_of_the_fixed_order(on_all, dtype):
    rows = inputs(dtype, 100)

    def check(calls, rank):
        for op in FOLDS:
            expected = folded(rows, op)
            part = np.array_split(expected, SIZE)[rank]
            everywhere, scattered = rows[rank].copy(), np.empty_like(part)
            at_root = rows[rank].copy() if rank == 1 else rows[rank]
            calls.allreduce(everywhere, op)
            calls.reduce(at_root, 1, op)
            calls.reduce_scatter(rows[rank], scattered, op)
            np.testing.assert_array_equal(everywhere, expected, op)
            np.testing.assert_array_equal(at_root, expected if rank == 1 else rows[rank], op)
            np.testing.assert_array_equal(scattered, part, op)

    on_all(check)


@pytest.mark.parametrize("dtype", [*NUMBERS, "?"])
def test_data_moves_to_where_it_belongs(on_all, dtype):
    rows = inputs(dtype, 6)

    def check(calls, rank):
        def expect(expected, call, source, *given, **named):
            output = np.zeros_like(expected)
            call(source, output, *given, **named)
            np.testing.assert_array_equal(output, expected)

        mine, before = rows[rank], (rank - 1) % SIZE
        expect(rows, calls.allgather, mine)
        expect(np.r_[rows[1, :1], rows[2, :2]], calls.allgather, mine[:rank], np.arange(SIZE))
        expect(mine, calls.scatter, rows if rank == 2 else None, root=2)
        expect(rows[:, 2 * rank : 2 * rank + 2].copy(), calls.all_to_all, mine)
        uneven = np.split(rows, [1, 3], axis=1)[rank].copy()
        expect(uneven, calls.all_to_all, mine, [1, 2, 3], [rank + 1] * SIZE)
        expect(rows[before], lambda i, o: calls.send_receive(i, (rank + 1) % SIZE, o, before), mine)
        if rank == 0:
            calls.gather(mine, None, 1)
            calls.send(mine, to=2)
            calls.broadcast(mine, root=0)
            return
        if rank == 1:
            expect(rows, calls.gather, mine, root=1)
        else:
            calls.gather(mine, None, 1)
            expect(rows[0], lambda _, output: calls.receive(output, source=0), None)
        expect(rows[0], lambda _, output: calls.broadcast(output, 0), None)

    on_all(check)


@pytest.mark.parametrize(
    "algorithm",
    ["direct", "star", "scatter", "ring", "log", "log-scatter", "tree", "per-host", "halving"],
)
def test_no_algorithm_writes_an_array_that_is_only_read(world, at_once, tmp_path, algorithm):
    sealed = unwritable(np.arange(300_000, dtype="i4"), tmp_path)

    def check(own):
        copy, total = (sealed if own.rank == 1 else np.zeros_like(sealed)), sealed.copy()
        own.broadcast(copy, 1)
        own.reduce(total if own.rank == 1 else sealed, 1)
        assert (copy == sealed).all() and (own.rank != 1 or (total == SIZE * sealed).all())

    at_once(check, world(SIZE, algorithm=algorithm))


def test_a_ranks_own_part_may_lie_in_the_whole(world, at_once):
    def check(own):
        whole = np.arange(7.0)
        own.reduce_scatter(whole, whole[own.chunk(7)])
        own.allgather(whole[own.chunk(7)], whole, [3, 2, 2])
        return whole.tolist(), own.chunk(7, 1)

    assert at_once(check, world(SIZE)) == [([0, 3, 6, 9, 12, 15, 18], slice(3, 5))] * SIZE


@pytest.mark.parametrize(
    ("option", "least", "most"), [({"order": "fast"}, 0, 1e-4), ({"quantized": True}, 1e-3, 2)]
)
def test_an_inexact_allreduce_gives_every_rank_the_same_bits(on_all, option, least, most):
    rows = inputs("f4", 1000)
    results = rows.copy()
    on_all(lambda calls, rank: calls.allreduce(results[rank], **option))
    assert (results == results[0]).all()
    assert least <= abs(results[0] - rows.sum(0, "f8")).max() < most


def test_a_count_above_two_to_the_31_arrives_whole():
    # Pages that are never touched take no memory, and one rank in place touches none.
    count = 2**31 + 5
    pages = np.frombuffer(mmap.mmap(-1, count), "u1")
    with muster.Communicator.connect(None, 0, [""]) as alone:
        alone.allgather(pages, pages, [count])
        assert str(count) in alone.recent_calls()[-1].call
        assert alone.chunk(count) == slice(0, count)


@pytest.mark.parametrize(
    "call",
    [
        lambda calls, rank: calls.allreduce(np.zeros(2), order="fast" if rank else "fixed"),
        lambda calls, rank: calls.allreduce(np.zeros(2, "i2" if rank else "u2")),
        lambda calls, rank: calls.broadcast(np.zeros(2), rank),
    ],
    ids=["order", "type", "root"],
)
def test_ranks_that_are_out_of_step_fail(on_all, call):
    def check(calls, rank):
        with pytest.raises(muster.FailureError, match="out of step"):
            call(calls, rank)

    on_all(check)


def test_a_refused_argument_starts_no_call(on_all):
    def check(calls, _):
        fine, fixed = np.zeros(SIZE), inputs("f8", SIZE)[0]
        for text, call in [
            ("the output is read-only", lambda: calls.all_to_all(fine, fixed)),
            ("the input has elements of type bool", lambda: calls.reduce_scatter(fine > 0, fine)),
            ("counts has -1", lambda: calls.allgather(fixed, fine, [-1, 2, 2])),
            ("or neither", lambda: calls.all_to_all(fixed, fine, [1, 1, 1])),
            ("order is 'any'", lambda: calls.allreduce(fine, order="any")),
            ("root is 2147483648", lambda: calls.broadcast(fine, 2**31)),
            ("source is -2147483649", lambda: calls.receive(fine, -(2**31) - 1)),
        ]:
            with pytest.raises(ValueError, match=text):
                call()
        calls.allreduce(fine)

    on_all(check)


def test_an_argument_of_the_wrong_type_is_named_and_starts_no_call(on_all):
    def check(calls, rank):
        fine = np.zeros(SIZE)
        for text, call in [
            ("root is 1.0", lambda: calls.reduce(fine, 1.0)),
            ("root is None", lambda: calls.broadcast(fine, None)),
            ("root is '0'", lambda: calls.gather(fine, fine, "0")),
            ("root is 1.0", lambda: calls.scatter(fine, fine, 1.0)),
            ("to is 1.0", lambda: calls.send(fine, 1.0)),
            ("source is 1.0", lambda: calls.send_receive(fine, 1, fine, 1.0)),
            ("quantized is 'no'", lambda: calls.allreduce(fine, quantized="no")),
            ("the output", lambda: calls.gather(fine, None, rank)),
        ]:
            with pytest.raises(TypeError, match=text):
                call()
        calls.broadcast(fine, np.int64(1))

    on_all(check)


def test_a_wrong_color_key_or_peer_is_named():
    with muster.Communicator.connect(None, 0, [""]) as alone:
        with pytest.raises(TypeError, match="color is None"):
            alone.split(None)
        with pytest.raises(ValueError, match="key is 2147483648"):
            alone.split(0, 2**31)
        with pytest.raises(TypeError, match="peer is '1'"):
            alone.transport_to("1")


@pytest.mark.parametrize("quantized", [0, 1, np.False_, np.True_])
def test_quantized_may_be_anything_that_equals_a_bool(on_all, quantized):
    def check(calls, _):
        given, plain = np.sin(np.arange(2000, dtype="f4") % 1000).reshape(2, -1)
        calls.allreduce(given, quantized=quantized)
        calls.allreduce(plain)
        assert (given != plain).any() == quantized

    on_all(check)


def test_a_wrong_length_fails_every_rank(on_all):
    def check(calls, rank):
        with pytest.raises(muster.FailureError if rank else ValueError, match="must have 3"):
            calls.allgather(np.zeros(1), np.zeros(SIZE if rank else 2))

    on_all(check)


def test_a_split_orders_by_key_and_outlives_its_parent(world, at_once):
    def check(own):
        part = own.split(own.rank % 2, key=-own.rank)
        own.close()
        members = np.zeros(part.world_size, int)
        part.allgather(np.array(own.rank), members)
        return part.rank, members.tolist()

    assert at_once(check, world(SIZE)) == [(1, [2, 0]), (0, [1]), (0, [2, 0])]


def test_the_options_reach_the_communicator(world, at_once):
    ranks = world(SIZE, transport="tcp", connections=2, algorithm="ring")
    at_once(lambda own: own.allreduce(np.zeros(3)), ranks)
    assert ranks[0].recent_calls()[-1].algorithm == "ring"
    with pytest.raises(ValueError, match="connections, not 99"):
        muster.Communicator.connect(None, 0, [""], connections=99)


def test_a_step_takes_every_operation_and_type():
    for step in muster.Replica({}).steps(1):
        for op in FOLDS:
            for dtype in NUMBERS:
                step.allreduce(np.ones(2, dtype), op)
        with pytest.raises(ValueError, match="bool"):
            step.allreduce(np.ones(2, bool))
        assert step.commit()


def test_shared_arrays_are_reduced_where_they_lie_to_the_same_bits(world, at_once):
    rows = inputs("f4", 5000)

    def reduce(own):
        ordinary, shared = rows[own.rank].copy(), muster.shared_array([50, 100])
        assert not shared.any()
        shared = shared.reshape(-1)  # Only the view keeps the memory.
        shared[:] = ordinary
        own.allreduce(ordinary)
        own.start.allreduce(shared).wait()
        return shared.tobytes() == ordinary.tobytes(), own.recent_calls()[-1].algorithm

    assert at_once(reduce, world(SIZE)) == [(True, "shared")] * SIZE


def test_a_shared_array_takes_shapes_and_types_as_numpy_does():
    for shape, dtype in [(3, float), ((), "i1"), ((2, 0), np.float16), (np.int64(2), "c8")]:
        ours, theirs = muster.shared_array(shape, dtype), np.zeros(shape, dtype)
        assert (ours.shape, ours.dtype, ours.flags.writeable) == (theirs.shape, theirs.dtype, True)
    with pytest.raises(ValueError, match="negative"):
        muster.shared_array((2, -1))
    with pytest.raises(ValueError, match="Python objects"):
        muster.shared_array(2, object)
    with pytest.raises(TypeError):
        muster.shared_array(1e6)
    with pytest.raises(muster.MusterError, match="cannot allocate a shared array"):
        muster.shared_array((10**10, 10**10))

import array
import ctypes

import numpy as np
import pytest

import muster


class OnlyDlpack:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self):
        return self.inner.__dlpack__()


def read_only(values):
    values.flags.writeable = False
    return values


@pytest.fixture(params=["tcp", "shm"])
def ranks(request, world):
    ranks = world(3, transport=request.param)
    assert ranks[0].transport_to(1) == request.param
    return ranks


@pytest.mark.parametrize("wrap", [np.asarray, memoryview, OnlyDlpack, OldDlpack])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_arrays_are_reduced_in_place(ranks, at_once, wrap, dtype):
    base = np.arange(6, dtype=dtype).reshape(2, 3)
    arrays = [base * (rank + 1) for rank in range(3)]
    at_once(lambda own: own.allreduce(wrap(arrays[own.rank][1:])), ranks)
    for rank, result in enumerate(arrays):
        np.testing.assert_array_equal(result, base * [[rank + 1], [6]])


def test_three_ranks_agree_on_whether_all_their_arrays_are_shared(world, at_once):
    """A rank can be at work before a third one's offer has reached the second."""

    def reduce(own):
        shared, ordinary = muster.shared_array(2500), np.zeros(2500, "f")
        for call in range(3000):
            values = ordinary if call % 30 == own.rank else shared
            values[:] = own.rank + call
            own.allreduce(values)
            assert (values == 3 * call + 3).all()

    at_once(reduce, world(3, transport="shm"))


def test_other_buffers_scalars_and_empty_arrays(ranks, at_once):
    def reduce(own):
        plain, foreign = array.array("d", [own.rank]), (ctypes.c_float * 1)(own.rank)
        scalar = np.array(own.rank)
        for each in (plain, foreign, scalar, np.zeros((0, 3))):
            own.allreduce(each, op=" Max")
        own.barrier()
        return plain[0], foreign[0], scalar, own.allgather_bytes(b"x" * own.rank)

    assert at_once(reduce, ranks) == [(2, 2, 2, [b"", b"x", b"xx"])] * 3


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (read_only(np.zeros(2)), ValueError, "read-only"),
        (OnlyDlpack(read_only(np.zeros(2))), ValueError, "read-only"),
        (b"12345678", ValueError, "read-only"),
        (np.zeros(4)[::2], ValueError, "not contiguous"),
        (OnlyDlpack(np.zeros((2, 2)).T), ValueError, "not contiguous"),
        (np.zeros(2, "bool"), ValueError, "bool; a reduction takes"),
        (np.zeros(2, ">f4"), ValueError, "byte order"),
        (np.zeros(2, "complex64"), ValueError, "format 'Zf'"),
        (np.zeros(9, "u1")[1:].view("f8"), ValueError, "aligned"),
        ([1.0], TypeError, "list"),
        (None, TypeError, "NoneType"),
    ],
)
def test_an_array_that_cannot_be_used_is_refused_and_harms_nothing(value, kind, text):
    with muster.Communicator.connect(None, 0, [""]) as alone:
        with pytest.raises(kind, match=text):
            alone.allreduce(value)
        alone.allreduce(np.zeros(1))


def test_a_failure_names_the_rank_at_fault(ranks, at_once):
    ranks[2].abort("out of memory")

    def blamed(own):
        with pytest.raises(RuntimeError, match="out of memory") as caught:
            own.barrier()
        return caught.value.rank

    assert at_once(blamed, ranks[:2]) == [2, 2]


def test_the_timeout_can_be_changed(ranks):
    ranks[0].timeout = 0.05
    with pytest.raises(TimeoutError, match=r"rank [12]"):
        ranks[0].barrier()


def test_an_exact_sum_does_not_depend_on_order():
    terms = np.array([[1e8], [1], [-1e8], [2**-20]], np.float32)
    results = set()
    for order in ([0, 1, 2, 3], [3, 0, 2, 1], [1, 3, 0, 2]):
        total, result = muster.ExactSum(1, max_terms=4), np.zeros(1, np.float32)
        for term in terms[order]:
            total.add(term)
        total.read(result)
        results.add(result.item())
    assert results == {1 + 2**-20}
    with pytest.raises(muster.OutOfRangeError, match=r"(?i)nan"):
        total.add(np.array([np.nan], np.float32))
    with pytest.raises(ValueError, match="float32"):
        total.add(np.zeros(1))

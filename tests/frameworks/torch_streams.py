"""Checks of `muster.torch.Stream` and `data_state`, which test_torch.py runs."""

import collections
import random

import datasets
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import muster.torch
from muster.torch import Replica, Stream
from processes import on_processes

SIZES = [23, 40, 9, 31, 0, 17]
FILES = [list(range(sum(SIZES[:i]), sum(SIZES[: i + 1]))) for i in range(len(SIZES))]
ALL = list(range(sum(SIZES)))
READ = collections.Counter()  # By this process.


class Plain(IterableDataset):
    def __init__(self, files=FILES):
        self.files = files

    def own_files(self):
        return self.files

    def __iter__(self):
        for file in self.own_files():
            for sample in file:
                READ[sample] += 1
                yield {"id": sample}


class ByWorker(Plain):
    def own_files(self):
        worker = get_worker_info()
        return self.files[worker.id :: worker.num_workers]


class Stateful(Plain):
    done = 0

    def __iter__(self):
        for sample in [each for file in self.files for each in file][self.done :]:
            self.done += 1
            READ[sample] += 1
            yield {"id": sample}

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Buffered(Stateful):
    """Its state lacks the buffer, as that of a shuffled data set of Hugging Face's does."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 5:
                yield buffer.pop(random.randrange(5))
        yield from buffer


def hugging_face():
    def rows(files):
        yield from Plain(files)

    return datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": FILES})


SOURCES = {
    "plain": lambda size: DataLoader(Plain(), size),
    "by worker": lambda size: DataLoader(ByWorker(), size, num_workers=2),
    "function": lambda size: lambda shard, shards: DataLoader(Plain(FILES[shard::shards]), size),
    "torchdata": lambda size: StatefulDataLoader(Stateful(), size, num_workers=1),
    "buffered": lambda size: StatefulDataLoader(Buffered(), size),
    "hub": lambda size: DataLoader(hugging_face(), size),
    "hub, mapped": lambda size: DataLoader(
        hugging_face().map(dict, batched=True, batch_size=7), size
    ),
    "hub, shuffled": lambda size: StatefulDataLoader(
        hugging_face().shuffle(seed=1, buffer_size=8), size, num_workers=1
    ),
}


class Log:
    """The samples of each epoch, as a part of the state."""

    def __init__(self):
        self.epochs = collections.defaultdict(list)

    def state_dict(self):
        return dict(self.epochs)

    def load_state_dict(self, state):
        self.epochs = collections.defaultdict(list, state)


def train(stream, place, total=1000, epochs=2, at=lambda step: None, **options):
    log = Log()
    with Replica(nn.Linear(1, 1), log, seed=5, **place, **options) as replica:
        for step in replica.steps(total):
            if step.epoch == epochs:
                break
            own = []
            for batch in step.batches(stream):
                own += batch["id"].tolist()
                batch.pop("id").zero_()  # A redone step must not see this.
                at(step)
            parts = step.allgather_bytes(bytes(own))
            if step.commit():
                log.epochs[step.epoch] += b"".join(parts)
    return log.state_dict()


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.forks
def test_each_sample_comes_once_in_each_epoch_and_in_one_order_whoever_dies(kind, tmp_path):
    def program(rank, place, die):
        def at(step):
            die(step.number, (step.member_index, step.number) in [(0, 2), (1, 5), (0, 12)])

        return train(Stream(SOURCES[kind](3), 4), place, at=at, checkpoint_dir=tmp_path)

    (calm,) = on_processes(1, lambda _, place, __: train(Stream(SOURCES[kind](3), 4), place))
    assert [sorted(each) for each in calm.values()] == [ALL, ALL]
    assert on_processes(3, program, deaths=3, fewest=2) == [calm] * 3


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.forks
def test_a_resumed_job_goes_on_at_the_next_sample_with_other_workers_and_batches(kind, tmp_path):
    def run(workers, size, count, total):
        def program(rank, place, die):
            stream = Stream(SOURCES[kind](size), count)
            return train(stream, place, total, epochs=1, checkpoint_dir=tmp_path)

        return on_processes(workers, program)[0][0]

    first = run(2, 4, 2, total=5)
    whole = run(3, 5, 3, total=1000)
    assert 20 <= len(first) <= 40
    assert (whole[: len(first)], sorted(whole)) == (first, ALL)


def test_a_stream_of_one_shard_has_the_order_of_its_loader():
    assert train(Stream(DataLoader(Plain(), 7), 3), {}) == {0: ALL, 1: ALL}


def test_the_streams_own_shuffle_differs_between_epochs_and_is_found_without_a_replay(tmp_path):
    def run(total, folder):
        READ.clear()
        stream = Stream(DataLoader(Stateful(), 4), 2, shuffle=16)
        return train(stream, {}, total, checkpoint_dir=folder)

    calm = run(1000, None)
    assert calm[0] != calm[1] != ALL == sorted(calm[0]) == sorted(calm[1])
    run(12, tmp_path)
    assert run(15, tmp_path)[0] == calm[0]
    assert not any(READ[sample] for sample in range(16, 80))


@pytest.mark.forks
def test_a_member_reads_only_its_own_shards():
    even = [list(range(start, start + 30)) for start in range(0, 120, 30)]

    def rows(files):
        yield from Plain(files)

    def program(rank, place, die):
        READ.clear()
        data = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": even})
        assert sorted(train(Stream(DataLoader(data, 5), 4), place, epochs=1)[0]) == ALL
        return sorted(sample for sample in READ if sample >= 10)  # All look at the first few.

    assert on_processes(2, program) == [ALL[10:60], ALL[60:]]


@pytest.mark.parametrize(
    "pipeline",
    [
        lambda data: data.shuffle(seed=1, buffer_size=9).skip(30),
        lambda data: data.filter(lambda _, index: index % 5, with_indices=True),
        lambda data: datasets.interleave_datasets([data, data.filter(lambda row: row["id"] > 22)]),
    ],
)
def test_a_pipeline_that_would_mean_other_samples_in_shards_keeps_its_meaning(pipeline):
    plain = [row["id"] for row in pipeline(hugging_face())]
    found = train(
        Stream(DataLoader(pipeline(hugging_face()), 4), 2), {}, epochs=1 + (len(plain) < 120)
    )
    assert all(epoch == plain for epoch in found.values())


def test_a_loader_with_a_sampler_of_its_own_is_shuffled_anew_in_each_epoch():
    rows = [{"id": sample} for sample in ALL]
    found = train(Stream(StatefulDataLoader(rows, 4, shuffle=True), 2), {})
    assert found[0] != found[1] != ALL == sorted(found[0]) == sorted(found[1])


@pytest.mark.forks
@pytest.mark.parametrize("when", ["in the loop", "after it", "last"])
@pytest.mark.parametrize("exact", [False, True])
def test_a_skipped_step_moves_on_in_the_stream(when, exact):
    def program(rank, place, die):
        stream, seen = Stream(DataLoader(Plain(), 2), 2), []
        model = nn.BatchNorm1d(1)
        with Replica(model, exact=exact, hash_interval=1, **place) as replica:
            for step in replica.steps(3):
                skips, batches = (rank, step.number) == (1, 1), []
                for batch in step.batches(stream):
                    batches.append(batch["id"].tolist())
                    model(batch["id"].float()[:, None]).sum().backward()
                    if skips and when == "in the loop":
                        step.skip()
                if skips and when == "after it":
                    step.skip()
                if skips and when != "last":
                    continue
                step.allreduce(torch.ones(1))
                step.once(int)
                if skips:
                    step.skip()
                elif step.commit():
                    seen += batches
        assert model.num_batches_tracked == 2
        return seen

    assert on_processes(2, program) == [[[0, 1], [8, 9]], [[2, 3], [10, 11]]]


def test_other_data_on_a_resume_takes_effect_and_is_logged(tmp_path, caplog):
    train(Stream(DataLoader(Plain(), 5), 2), {}, total=2, checkpoint_dir=tmp_path)
    other = Stream(DataLoader(Plain(FILES[1:]), 5), 2)
    assert train(other, {}, total=3, checkpoint_dir=tmp_path)[0] == ALL[:20] + ALL[23:33]
    assert "reads a stream that is new to it" in caplog.text


def test_data_that_has_changed_behind_the_position_is_refused(tmp_path):
    train(Stream(DataLoader(Plain(), 5), 2), {}, total=4, checkpoint_dir=tmp_path)
    with pytest.raises(muster.FailureError, match="not those that the job has trained on"):
        train(Stream(DataLoader(Plain(FILES[::2]), 5), 2), {}, checkpoint_dir=tmp_path)


@pytest.mark.forks
def test_a_stream_that_is_split_by_rank_is_refused():
    def program(rank, place, die):
        with pytest.raises(muster.FailureError) as error:
            train(Stream(DataLoader(Plain(FILES[rank::2]), 2), 2), place)
        return "Do not split it by rank" in str(error.value)

    assert all(on_processes(2, program))


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return ({"id": random.Random().randrange(256)} for _ in range(100))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train(Stream(DataLoader(Unrepeatable()), 1), {}), "other samples each time"),
        (lambda: train(Stream(DataLoader(Plain([])), 1), {}), "has no samples"),
        (lambda: train(DataLoader(Plain()), {}), r"muster\.torch\.Stream"),
        (lambda: Stream(iter(ALL), 1), "can be read only once"),
        (lambda: Stream(5, 1), "not of 5"),
        (lambda: Stream(ALL, 1, shuffle=True), "give the number of samples"),
        (lambda: Replica(nn.Linear(1, 1), StatefulDataLoader(Plain())), r"muster\.torch\.Stream"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises((muster.MusterError, TypeError), match=message):
        make()


@pytest.mark.forks
def test_a_data_shards_state_follows_it_from_member_to_member(tmp_path):
    def run(workers, total, deaths):
        def program(rank, place, die):
            with Replica(nn.Linear(1, 1), checkpoint_dir=tmp_path, **place) as replica:
                for step in replica.steps(total):
                    for index in step.micro_batches(3):
                        hidden = step.data_state.setdefault("hidden", torch.zeros(2))
                        assert hidden.tolist() == [step.number * (index + 1)] * 2
                        hidden += index + 1
                        die(step.number, (rank, step.number) in [(0, 2), (1, 4)])
                    step.commit()
            return True

        return all(on_processes(workers, program, deaths=deaths))

    assert run(2, 6, deaths=2)
    assert run(3, 9, deaths=0)


def test_a_data_state_keeps_the_number_of_micro_batches_as_it_is():
    with (
        Replica(nn.Linear(1, 1)) as replica,
        pytest.raises(muster.FailureError, match="for each of 3 micro-batches"),
    ):
        for step in replica.steps(2):
            for _ in step.micro_batches(3 - step.number):
                step.data_state.clear()
            step.commit()

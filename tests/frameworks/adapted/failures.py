"""Each framework ends as it does on Gloo, whichever worker dies, and wherever."""

import os
import random

import pytest

import jobs
from compare import assert_same, calm, check
from jobs import Kill
from programs import accelerate_loop, lightning_fit, trainer

PROGRAMS = pytest.mark.parametrize("program", [trainer, lightning_fit, accelerate_loop])
SEEDS = range(int(os.environ.get("KILL_SEEDS", 2)))


@PROGRAMS
@pytest.mark.parametrize("size", [2, 3])
def test_with_no_failure(program, size, tmp_path):
    check(program, tmp_path, size)


@PROGRAMS
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("replace", ["at once", "never"])
def test_a_death_in_a_step(program, rank, replace, tmp_path):
    outcome = check(program, tmp_path, 2, [Kill(rank, 23, "training")], replace)
    assert set(outcome.results) == ({0, 1} if replace == "at once" else {1 - rank})


@PROGRAMS
@pytest.mark.parametrize(("count", "moment"), [(7, "evaluating"), (3, "a save")])
def test_rank_0_dies_in_an_evaluation_or_a_save(program, count, moment, tmp_path):
    check(program, tmp_path, 3, [Kill(0, count, moment)])


@PROGRAMS
@pytest.mark.parametrize("rank", [0, 1])
def test_a_replacement_after_the_end_gets_the_weights_and_logs_nothing(program, rank, tmp_path):
    outcome = jobs.run(program, tmp_path, 2, kills=[Kill(rank, 21, "training")], replace="late")
    assert set(outcome.results) == {0, 1}
    assert_same(outcome, calm(program, 2))


def _check_random_deaths(program, seed, folder, **settings):
    chance = random.Random(f"{program.__name__} {seed}")
    size = chance.choice([2, 3, 3])
    moments = calm(program, size, on_muster=True, **settings).moments
    last = len(moments) - moments[::-1].index("after the vote")
    ranks = chance.sample(range(size), chance.randint(1, size - 1))
    first = next(i for i, name in enumerate(moments) if name == "before the next step") + 3
    kills = [Kill(rank, chance.randrange(first, last * 9 // 10)) for rank in ranks]
    print(size, kills)
    replace = chance.choice(["at once", "freely", "never"])
    check(program, folder, size, kills, replace, **settings)


@PROGRAMS
@pytest.mark.parametrize("seed", SEEDS)
def test_deaths_at_random_moments(program, seed, tmp_path):
    _check_random_deaths(program, seed, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_deaths_around_validations_within_a_step(seed, tmp_path):
    settings = {"val_check_interval": 2, "accumulate_grad_batches": 5, "max_epochs": 2}
    _check_random_deaths(lightning_fit, seed, tmp_path, contrastive=seed % 2 == 0, **settings)

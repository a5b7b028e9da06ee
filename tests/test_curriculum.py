"""Stages of length, mix and batch inside one run."""

from contextlib import closing
from dataclasses import replace

import pytest

from megak3 import Layout, Stage, train
from megak3.data import builtin_corpus
from megak3.engine.feed import TextFeed
from megak3.engine.layouts import check_stages
from megak3.errors import ConfigError, DataError
from megak3.parallel import Mesh
from tests.micro_recipe import recipe
from tests.ranks import run_ranks
from tests.runs import metrics
from tests.test_resume import assert_same_run

PLAIN = replace(recipe(), steps=6)


def staged():
    mix = (f"{builtin_corpus('train')}:1", f"{builtin_corpus('valid')}:3")
    stages = (
        Stage(after=2, seq_len=32, global_batch=2),
        Stage(after=4, seq_len=64, global_batch=1, train=mix),
    )
    data = replace(PLAIN.data, seq_len=15, valid=builtin_corpus("valid"))  # no cp divides the first length
    return replace(PLAIN, data=data, curriculum=stages)


def rows(recipe, steps):
    with closing(TextFeed(recipe, recipe.build_model(Mesh()))) as feed:
        return [batch.tokens.tolist() for step in steps for batch in feed.train(step)]


def test_resuming_at_each_boundary_with_a_larger_cp_equals_the_unbroken_run(tmp_path):
    train(staged(), tmp_path / "whole")
    lines = metrics(tmp_path / "whole")
    assert [line["tokens"] for line in lines] == [60, 60, 64, 64, 64, 64]
    assert [line["lr"] for line in lines] == [PLAIN.optimizer.rate(step, 6) for step in range(1, 7)]

    train(replace(staged(), stop_at=2), tmp_path / "parts")
    run_ranks(2, train, replace(staged(), layout=Layout(cp=2), stop_at=4), tmp_path / "parts")
    run_ranks(4, train, replace(staged(), layout=Layout(cp=4, ep=2)), tmp_path / "parts")
    assert_same_run(tmp_path / "parts", tmp_path / "whole", 1e-8)


def test_a_new_batch_size_goes_on_through_the_same_samples():
    ramp = replace(PLAIN, curriculum=(Stage(after=1, global_batch=2), Stage(after=3, global_batch=8)))
    assert rows(ramp, [1, 2, 3, 4]) == rows(PLAIN, [1, 2, 3, 4])


def test_a_new_mix_is_read_from_its_first_step():
    valid = builtin_corpus("valid")
    switched = replace(PLAIN, curriculum=(Stage(after=2, train=(str(valid),)),))
    assert rows(switched, [2]) == rows(PLAIN, [2])
    tokens = valid.with_suffix(".bin").read_bytes()
    for row in rows(switched, [3, 4]):
        assert b"".join(token.to_bytes(2, "little") for token in row) in tokens


def test_only_stages_that_have_not_begun_may_change(tmp_path):
    first, second = Stage(after=1, seq_len=8), Stage(after=2, global_batch=2)
    train(replace(PLAIN, curriculum=(first, Stage(after=2, seq_len=4)), stop_at=2), tmp_path)
    for stages in [
        (),
        (replace(first, seq_len=4),),
        (replace(first, global_batch=1),),
        (replace(first, after=2),),
    ]:
        with pytest.raises(ConfigError, match=r"cannot resume after step 2: curriculum\[0\]"):
            train(replace(PLAIN, curriculum=stages), tmp_path)
    train(replace(PLAIN, curriculum=(first, second), stop_at=3), tmp_path)
    assert [line["tokens"] for line in metrics(tmp_path)] == [64, 32, 16]


def test_every_stage_that_the_job_will_run_is_checked_first(tmp_path):
    with pytest.raises(ConfigError, match=r"at step 5: data\.global_batch=1 must be a multiple"):
        check_stages(staged(), 2, first_step=1)
    check_stages(replace(staged(), stop_at=4), 2, first_step=1)
    uneven = (Stage(after=1, micro_batch=3), Stage(after=2, micro_batch=1))
    with pytest.raises(ConfigError, match="at step 2"):
        train(replace(PLAIN, curriculum=uneven), tmp_path)
    with pytest.raises(DataError, match="nowhere"):
        train(replace(PLAIN, curriculum=(Stage(after=5, train=("nowhere",)),)), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("stages", "complaint"),
    [
        ((Stage(after=0),), r"curriculum\[0\].after=0"),
        ((Stage(after=3), Stage(after=3)), r"curriculum\[1\].after=3"),
        ((Stage(after=3, seq_len=0),), r"curriculum\[0\]: data.seq_len=0"),
    ],
)
def test_bad_stages_are_refused(stages, complaint):
    with pytest.raises(ConfigError, match=complaint):
        replace(PLAIN, curriculum=stages)

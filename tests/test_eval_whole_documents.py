import json
import random
from dataclasses import replace

import pytest

from megak3 import DataConfig, EvalConfig, train
from megak3.cli import main
from tests.micro_recipe import recipe
from tests.runs import metrics
from tests.test_data import write_megatron


def test_eval_repeats_the_validation_of_a_run_on_whole_documents(tmp_path, capsys):
    rng = random.Random(0)
    documents = [[rng.choices(range(256), k=n)] for n in rng.choices([3, 7, 11], k=12)]
    prefix = write_megatron(tmp_path / "c", documents)
    data = DataConfig(prefix, prefix, 16, 2, whole_documents=True)
    train(replace(recipe(), data=data, steps=1, eval=EvalConfig(batches=99)), tmp_path / "run")

    def loss(*flags):
        capsys.readouterr()
        main(["eval", str(tmp_path / "run"), "--dtype", "float64", "--device", "cpu", *flags])
        return json.loads(capsys.readouterr().out)["loss"]

    expected = pytest.approx(metrics(tmp_path / "run")[-1]["valid_loss"], rel=1e-10)
    assert loss() == expected
    assert loss("--data", str(prefix), "--seq-len", "16") != expected

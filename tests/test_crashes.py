"""SIGKILL, at seeded moments. benchmarks/crashes.py does the same at length."""

import random
from pathlib import Path

import pytest

from benchmarks import crashes
from tests.support import TINY, mpo_run


@pytest.mark.parametrize(
    "moments", ["saving", pytest.param("training starting saving", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("unrolled_threefry")
def test_a_run_that_is_killed_ends_like_an_unbroken_one(moments):
    steps = 16_000 * len(moments := moments.split())
    words = [*TINY, f"total_steps={steps}", "eval.every_steps=1000"]
    often = ["systems.mpo", *words, "checkpoint.every_steps=2500", "checkpoint.every_seconds=0.1"]
    whole, broken = Path("whole").absolute(), Path("broken").absolute()
    assert mpo_run(*words, "run_dir=whole") == 0
    kills = crashes.kill_repeatedly(often, broken, 2 * steps // 3, moments, random.Random(0))
    assert 0 < kills[0]["step"] <= kills[-1]["step"] < steps
    assert {"metrics.jsonl", "learner_state/key"} < set(crashes.differences(whole, broken))

    assert mpo_run(*words, "checkpoint.every_steps=0", "run_dir=broken") == 0
    assert crashes.differences(whole, broken) == []
    assert all(path.name.isdecimal() for path in broken.glob("checkpoints/*"))

"""What a repair's held-out cases must show before it calls the agent better."""

import numpy as np
import pytest

import policyfuzz
from benchmarks.gates.regress import scores
from policyfuzz_services.jobs.repair.cases import CaseSplits
from policyfuzz_services.jobs.repair.evaluation import compare_scores
from tests.repair import failing_agents

NAMES = ["crash rule", "steady"]
CASES = np.arange(300)


def test_fewer_failures_are_no_gain_if_more_of_them_are_falls():
    before = scores(np.column_stack([CASES < 0, CASES < 90]))
    steadier = scores(np.column_stack([CASES < 0, CASES < 20]))
    falling = scores(np.column_stack([CASES < 20, CASES < 0]))
    assert compare_scores(before, steadier, NAMES).better
    found = compare_scores(before, falling, NAMES)
    assert (found.better, found.worse_on) == (False, ["crash rule"])


def test_a_gain_on_one_episode_that_repeats_is_not_shown():
    before, after = (scores(CASES[:, None] < count, CASES // 100) for count in (100, 0))
    found = compare_scores(before, after, NAMES[:1])
    assert not found.better and [notice.code for notice in found.notices] == [
        "gain-on-few-episodes"
    ]


@pytest.mark.slow
def test_every_case_has_its_own_seed_unless_the_campaign_fixed_one(tmp_path, monkeypatch):
    seeds, run = [], CaseSplits.run

    def noting(self, policy, cases, *more, **named):
        seeds.extend(cases.env_seeds.tolist())
        return run(self, policy, cases, *more, **named)

    monkeypatch.setattr(CaseSplits, "run", noting)
    subject = failing_agents.subject(tmp_path, "PPO") | {"strategy": "random", "tests": 40}
    small = {"episodes": 4, "held_out": 30, "fuzz_tests": 0, "workers": 1, "trust_code": True}
    policyfuzz.run(**subject, out=tmp_path / "default")
    assert not policyfuzz.repair(tmp_path / "default", **small).notices
    assert 0 not in seeds and len(set(seeds)) > 30

    seeds.clear()
    policyfuzz.run(**subject, env_seed=7, out=tmp_path / "fixed")
    (notice,) = policyfuzz.repair(tmp_path / "fixed", **small).notices
    assert (notice.code, set(seeds)) == ("held-out-one-seed", {7})

"""The portfolio with named arms, its screening arm, and what they are rewarded for."""

from dataclasses import replace

import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.records import Origin, Phase, Proposals, Verdict
from policyfuzz_services.fuzzer.strategies.crash_portfolio import Bandit
from policyfuzz_services.fuzzer.strategies.screening import CrashReward
from tests.fuzzer.scripted import SQUARE, lines, results, session_of

ARMS = {"arms": "mdpfuzz, qdfuzz"}


def left(inputs):
    return (inputs[:, 0] < 0.2) & (inputs[:, 1] < 0.25)


def right(inputs):
    return (inputs[:, 0] > 0.8) & (inputs[:, 1] > 0.75)


def fuzz(settings, spoil=lambda told, inputs: told):
    """Two corners crash, each a twentieth of the square. Returns the tests after the 400th."""
    session = session_of("portfolio", settings, SQUARE, batch_size=50, initial_size=200)
    batches = []
    while sum(map(len, batches)) < 1_000:
        batches.append(proposals := session.ask(50))
        inputs = proposals.cases.inputs
        told = results(proposals, crashed=left(inputs) | right(inputs), states=lines(inputs))
        told = replace(told, trajectory_hashes=hash_rows(inputs, proposals.cases.env_seeds))
        session.tell(spoil(told, inputs))
    return Proposals.concatenate(batches), session


def shares(tests):
    inputs = tests.cases.inputs[400:]
    return left(inputs).mean(), right(inputs).mean()


@pytest.mark.parametrize("settings", [{"arms": []}, ARMS])
def test_it_learns_where_the_crashes_are_and_keeps_to_all_of_them(settings):
    assert min(shares(fuzz(settings)[0])) > 0.2


def test_without_greed_screening_is_random():
    tests, _ = fuzz({"arms": {"screening": {"greed": 0, "mutant_share": 0}}})
    assert max(shares(tests)) < 0.09


def one_trajectory(told, inputs):
    return replace(told, trajectory_hashes=np.where(left(inputs), 1, told.trajectory_hashes))


def unavoidable(told, inputs):
    return replace(told, verdicts=np.where(left(inputs), Verdict.UNCONFIRMED, told.verdicts))


@pytest.mark.parametrize("spoil", [one_trajectory, unavoidable])
def test_it_leaves_crashes_that_tell_nothing(spoil):
    worthless, worthwhile = shares(fuzz(ARMS, spoil)[0])
    assert worthless < 0.08 and worthwhile > 0.4


def test_the_arms_share_one_initial_phase_and_each_gets_a_turn():
    tests, session = fuzz(ARMS | {"show_yields": True})
    initial = tests.origins[tests.phases == Phase.INITIAL].tolist()
    assert initial == [Origin.RANDOM] * 200 + [Origin.PROBE] * 200
    (remark,) = session.snapshot().remarks
    assert remark.split(": ")[1].startswith("screening")
    assert all(arm in remark for arm in ("random", "mdpfuzz", "qdfuzz"))


def test_jittering_one_crash_rewards_less_than_a_new_kind():
    crash_reward, rng = CrashReward(6, 0.25), np.random.default_rng(0)
    session = session_of("random")

    def reward(ends):
        proposals = session.ask(len(ends))
        told = results(proposals, crashed=True, states=lines(ends))
        hashes = proposals.cases.ids.astype(np.uint64)
        return crash_reward.reward(replace(told, trajectory_hashes=hashes), rng)

    reward(np.vstack([rng.normal(centre, 0.01, (20, 2)) for centre in ([0, 0], [1, 1])]))
    jittered, new = reward([[0.001, 0], [1, -1]])
    assert (jittered, new) == pytest.approx((0.25 + 0.75 / 21, 1))


def test_the_bandit_follows_the_arm_that_rewards_now():
    bandit, rng = Bandit(3, memory=500), np.random.default_rng(0)
    for chances in ([0.3, 0.02, 0.02], [0, 0.02, 0.3]):
        for _ in range(60):
            pulls = bandit.share(50, rng)
            arms = np.repeat(np.arange(3), pulls)
            bandit.learn(arms, rng.binomial(1, np.take(chances, arms)))
        assert pulls[np.argmax(chances)] >= 40


def test_the_bandit_decides_sooner_on_small_steady_rewards_than_on_rare_large_ones():
    def share_of_the_better(reward):
        bandit = Bandit(2, memory=10_000)
        for arm, total in enumerate([6, 3]):
            bandit.learn(np.full(200, arm), reward * (np.arange(200) < total / reward))
        return bandit.share(2_000, np.random.default_rng(0))[0] / 2_000

    assert share_of_the_better(1) < 0.88 < 0.93 < share_of_the_better(0.25)


@pytest.mark.parametrize(
    ("arms", "complaint"),
    [
        (["portfolio"], "one of its own arms"),
        (["qdfuz"], "did you mean 'qdfuzz'"),
        ({"qdfuzz": {"bin": 3}}, "did you mean 'bins'"),
    ],
)
def test_wrong_arms_are_explained(arms, complaint):
    with pytest.raises(SetupError, match=complaint):
        session_of("portfolio", {"arms": arms})

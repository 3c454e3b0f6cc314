"""What every registered strategy promises, called directly and over gRPC."""

import functools
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import threadpoolctl
import torch

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Outcome, Proposals
from policyfuzz_services.domain.services import FuzzerSetup
from policyfuzz_services.fuzzer.strategies.random import Random
from tests.fuzzer.scripted import (
    QUICK,
    VARIANTS,
    lines,
    play,
    results,
    session_of,
    spec_for,
    verdicts,
)

BATCH, LAG, CORPUS, BATCHES = 20, 3, 40, 20
ENV = {
    "name": "CartPole-v1",
    "horizon": 30,
    "inputs": {
        "length": {"range": [0, 1], "attribute": "length"},
        "force": {"range": [5, 15], "integer": True, "attribute": "force_mag"},
        "gravity": {"choices": [1.6, 3.7, 9.8], "attribute": "gravity"},
        "step": {"range": [0.02, 0.02], "attribute": "tau"},
    },
}
# Describing the walker compiles its physics on first use.
WALKER = pytest.param("bipedal-walker", marks=pytest.mark.slow)
SEVERE_FIRST = {"severe", "portfolio"}
every_strategy = pytest.mark.parametrize("strategy", VARIANTS)


def setup_of(services, strategy, settings=None, env=ENV, **changes):
    settings = QUICK.get(strategy, {}) | (settings or {})
    sizes = {"batch_size": BATCH, "lag": LAG, "initial_size": CORPUS}
    spec = spec_for(strategy, settings, env=env, **sizes | changes)
    return FuzzerSetup(spec=spec, environment=services.simulation.describe(spec.env))


def answer(session, proposals, pause_step):
    """Makes up results with every outcome, which depend on nothing but the tests."""
    inputs, ids = proposals.cases.inputs, proposals.cases.ids
    states = lines(np.cos(inputs * 3) + inputs[:, :1])
    outcomes = np.select(
        [ids % 17 == 0, ids % 19 == 0, inputs[:, 0] > 0.7],
        [Outcome.ERROR, Outcome.INVALID, Outcome.CRASH],
        Outcome.PASS,
    )
    if pause_step:
        outcomes[verdicts(session, proposals, states, pause_step)] = Outcome.STOPPED
    descriptors = np.hstack([states.mean(axis=1), states[:, -1]])
    returns = np.sin(inputs.sum(axis=1))
    return results(proposals, returns, states=states, descriptors=descriptors, outcomes=outcomes)


def fuzz(fuzzer, setup, batches=BATCHES, restore_every=None):
    """Returns what was proposed, and the last snapshot."""
    pause_step = fuzzer.plan(setup).needs.pause_step
    session, flights, told = fuzzer.open(setup), deque(), []
    for batch in range(batches):
        while len(flights) < LAG and (proposals := session.ask(BATCH)):
            flights.append(proposals)
        if restore_every and batch % restore_every == 0:
            with closing(session):
                session = fuzzer.open(setup, session.snapshot().data)
            flights = deque(session.restored)
        told.append(flights.popleft())
        session.tell(answer(session, told[-1], pause_step))
    with closing(session):
        return Proposals.concatenate(told), session.snapshot()


@pytest.fixture(scope="module")
def fuzz_once(local):
    return functools.cache(lambda strategy: fuzz(local.fuzzer, setup_of(local, strategy)))


@pytest.fixture(params=VARIANTS)
def reference(request, local, fuzz_once):
    return setup_of(local, request.param), *fuzz_once(request.param)


def test_inputs_stay_in_the_space_and_have_a_true_ancestry(reference):
    setup, tests, _ = reference
    assert setup.environment.input_space.contains(tests.cases.inputs).all()
    assert tests.cases.ids.tolist() == list(range(len(tests)))
    children = tests[tests.parents >= 0]
    assert (children.parents < children.cases.ids).all()
    assert (children.roots == tests.roots[children.parents]).all()
    assert (children.generations == tests.generations[children.parents] + 1).all()


def test_an_episode_that_did_not_run_is_never_a_parent(reference):
    parents = reference[1].parents
    assert not ((parents >= 0) & ((parents % 17 == 0) | (parents % 19 == 0))).any()


@pytest.mark.parametrize("strategy", sorted(set(VARIANTS) - SEVERE_FIRST))
def test_the_initial_corpus_is_the_same_for_all(local, fuzz_once, strategy):
    tests, _ = fuzz_once(strategy)
    size = QUICK["gmodel"]["round_size"] // 2 if strategy == "gmodel" else CORPUS
    corpus = local.fuzzer.open(setup_of(local, "random")).ask(size)
    assert np.array_equal(tests.cases.inputs[:size], corpus.cases.inputs)


def test_the_same_seed_gives_the_same_tests_however_often_it_is_restored(remote, reference):
    setup, tests, snapshot = reference
    again, last = fuzz(remote.fuzzer, setup, restore_every=9)
    assert np.array_equal(again.cases.inputs, tests.cases.inputs)
    assert np.array_equal(again.parents, tests.parents)
    assert last == snapshot


def test_another_seed_gives_other_tests(local, reference):
    setup, tests, _ = reference
    other, _ = fuzz(local.fuzzer, setup.replace(spec=setup.spec.replace(seed=1)), batches=1)
    lengths = np.setdiff1d(other.cases.inputs[:, 0], [0, 1])
    assert len(lengths) and not np.isin(lengths, tests.cases.inputs[:, 0]).any()


def test_the_recorded_settings_plan_the_same_campaign(services, reference):
    setup = reference[0]
    plan = services.fuzzer.plan(setup)
    assert services.fuzzer.plan(setup_of(services, setup.spec.strategy, plan.settings)) == plan


@pytest.mark.slow
def test_campaigns_that_share_a_process_leave_each_other_and_torchs_generator_alone(local):
    setups = [setup_of(local, name) for name in ("curefuzz", "gmodel", "seqdivfuzz")]
    before = torch.get_rng_state()
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(lambda setup: fuzz(local.fuzzer, setup, 12)[1], setups))
    assert together == [fuzz(local.fuzzer, setup, 12)[1] for setup in setups]
    assert torch.equal(torch.get_rng_state(), before)


def test_numpy_has_one_thread_while_a_strategy_works_and_gets_its_own_back(monkeypatch):
    def threads():
        return {
            i["num_threads"] for i in threadpoolctl.threadpool_info() if "numpy" in i["filepath"]
        }

    during = []
    monkeypatch.setattr(Random, "tell", lambda *_: during.append(threads()))
    with threadpoolctl.threadpool_limits(2, "blas"):
        play(session_of("random"), 1)
        assert (during, threads()) == ([{1}], {2})


@pytest.mark.parametrize("strategy", sorted(set(VARIANTS) - {"random"} - SEVERE_FIRST))
def test_asking_a_strategy_that_waits_changes_nothing(services, strategy):
    with closing(services.fuzzer.open(setup_of(services, strategy))) as session:
        session.ask(100)
        waiting = session.snapshot()
        assert not session.ask(100)
        assert session.snapshot() == waiting


@every_strategy
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [0, np.inf])
def test_constant_and_infinite_states_do_no_harm(strategy, value):
    session = session_of(strategy, QUICK.get(strategy), initial_size=30)
    states = lines([[0, 1]]) * 0 + [value, -value]
    for _ in range(6):
        inputs = play(session, 30, states=states, crashed=lambda x: x[:, 0] > 0.7).cases.inputs
        assert ((inputs >= 0) & (inputs <= 1)).all()


@every_strategy
def test_a_finite_space_is_used_up(local, strategy):
    env = ENV | {"inputs": {name: ENV["inputs"][name] for name in ("force", "gravity")}}
    session, seen = local.fuzzer.open(setup_of(local, strategy, env=env, initial_size=5)), set()
    while proposals := session.ask(BATCH):
        inputs = proposals.cases.inputs
        seen |= set(map(tuple, inputs))
        states = lines(np.tile(inputs, 2))
        session.tell(results(proposals, -inputs.sum(axis=1), states=states))
        assert proposals.cases.ids[-1] < 2_000
    assert len(seen) == 11 * 3


@pytest.mark.parametrize(
    ("strategy", "settings", "complaint"),
    [
        ("qdfuz", {}, "did you mean 'qdfuzz'"),
        ("mdpfuzz", {"tries": 3}, "unknown key 'tries'"),
        ("mdpfuzz-gmm", {"component": 3}, "did you mean 'components'"),
        ("mdpfuzz-gmm", {"update_rate": 1}, "'update_rate' should be less than 1"),
        ("curefuzz", {"when_empty": "wait"}, "'when_empty' should be 'refill' or 'stop'"),
        ("curefuzz", {"outlier_share": 10}, "'outlier_share' should be less than or equal to 1"),
        ("gmodel", {"round_size": 1}, "'round_size' should be greater than or equal to 2"),
        ("gmodel", {"state_bounds": [5, -5]}, "with the lower bound first"),
        ("qdfuzz", {"bounds": [[0, 1]]}, "'bounds' .* at least 2 items"),
        ("seqdivfuzz", {"checkpoint": 31}, "within the horizon of 30 steps"),
        ("seqdivfuzz", {"encoder": "full"}, "span 14 steps, but its checkpoint is at 12"),
    ],
)
def test_bad_settings_are_explained(services, strategy, settings, complaint):
    with pytest.raises(SetupError, match=complaint):
        services.fuzzer.plan(setup_of(services, strategy, settings))


@pytest.mark.parametrize("strategy", sorted(set(VARIANTS) - {"random"}))
def test_a_guided_strategy_refuses_an_input_that_is_only_a_seed(services, strategy):
    with pytest.raises(SetupError, match="only a seed"):
        services.fuzzer.plan(setup_of(services, strategy, env="CartPole-v1"))


@every_strategy
@pytest.mark.parametrize("env", ["mountain-car", WALKER])
def test_a_benchmarks_constants_apply_unless_the_user_overrides_them(local, strategy, env):
    setup = setup_of(local, strategy, env=env)
    plan = local.fuzzer.plan(setup)
    published = setup.environment.strategy_settings.get(strategy, {})
    assert plan.settings | published == plan.settings
    if strategy == "seqdivfuzz":
        assert plan.needs.pause_step == {"mountain-car": 80, "bipedal-walker": 120}[env]
        own = local.fuzzer.plan(setup_of(local, strategy, {"fresh_below": None}, env))
        assert (plan.settings["fresh_below"], own.settings["fresh_below"]) == (0.02, None)

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from policyfuzz_services.domain.records import Outcome, Phase
from policyfuzz_services.fuzzer.strategies.seqdivfuzz import PrefixClassifier, training_pairs
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from tests.fuzzer.scripted import HORIZON, lines, play, results, session_of, verdicts
from tests.support.services import toy
from tests.support.toys import line

CHECKPOINT = 12
BRIEF = {"most_steps": 200}
FULL_ENCODER = {"encoder": "full", "kernel_sizes": [3, 2, 1], "epochs": 1, "training_batch": 16}


def crashes(inputs):
    return inputs[:, 0] > 0.7


def telling(inputs):
    """Paths whose direction gives the outcome away from the first step."""
    return lines(np.column_stack([inputs, crashes(inputs)]))


def started(settings, states=telling, size=300):
    session = session_of("seqdivfuzz", BRIEF | settings, initial_size=size)
    while (batch := session.ask(size)).phases[0] == Phase.INITIAL:
        inputs = batch.cases.inputs
        assert not verdicts(session, batch, states(inputs), CHECKPOINT).any()
        session.tell(results(batch, crashed=crashes(inputs), states=states(inputs)))
    return session, batch


def judged(session, batch, states=telling):
    return verdicts(session, batch, states(batch.cases.inputs), CHECKPOINT)


@pytest.mark.slow
def test_a_campaign_stops_passes_at_the_checkpoint_and_lets_crashes_finish(local):
    # From a start beyond 0.7 the car reaches the cliff, at step 21 at the earliest.
    env = line(horizon=30, arguments={"speed": 0.01})
    env["inputs"]["start"]["range"] = [0, 0.8]
    summary = local.run(
        env=env,
        agent=toy(local, "bold"),
        strategy="seqdivfuzz",
        settings={"seqdivfuzz": BRIEF},
        tests=1_100,
        initial_size=300,
        batch_size=100,
    )
    names = ["input", "outcome", "steps", "phase"]
    table = pa.concat_tables(CampaignDirectory(local.root / summary.id).tables(names))
    tests = {name: np.array(table[name].to_pylist()) for name in names}
    search, stopped = tests["phase"] == "search", tests["outcome"] == "stopped"
    doomed = crashes(tests["input"])
    assert not stopped[~search].any()
    assert set(tests["steps"][stopped]) == {CHECKPOINT}
    assert stopped[search & ~doomed].mean() > 0.8
    assert np.mean(tests["outcome"][search & doomed] == "crash") > 0.8


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param(FULL_ENCODER, marks=pytest.mark.slow)],
    ids=["compact", "full"],
)
def test_a_verdict_follows_the_prefix_and_is_the_same_alone_and_in_a_batch(settings):
    session, batch = started(settings | {"audit_share": 0, "least_examples": 10}, size=40)
    stopped, doomed = judged(session, batch), crashes(batch.cases.inputs)
    assert stopped[~doomed].mean() > 0.8
    assert stopped[doomed].mean() < 0.2
    assert [judged(session, batch[row : row + 1])[0] for row in range(8)] == stopped[:8].tolist()


def test_with_stopping_off_the_inputs_are_those_of_mdpfuzz_gmm():
    script = {"returns": lambda x: -x[:, 0], "crashed": crashes, "states": telling}
    plain = session_of("mdpfuzz-gmm", initial_size=100)
    off = session_of("seqdivfuzz", {"stop_early": False}, initial_size=100)
    ignored = session_of("seqdivfuzz", {"most_steps": 1}, initial_size=100)
    assert off.strategy.needs == plain.strategy.needs
    for _ in range(25):
        due = play(plain, 50, **script).cases.inputs
        assert np.array_equal(play(off, 50, **script).cases.inputs, due)
        assert np.array_equal(play(ignored, 50, **script).cases.inputs, due)


def test_nothing_is_stopped_before_twenty_crashes():
    session, batch = started({}, size=20)
    assert not judged(session, batch).any()
    assert "has stopped nothing" in session.snapshot().remarks[0]


def test_nothing_is_stopped_if_prefixes_do_not_reveal_the_outcome():
    def alike(inputs):
        return lines(np.ones((len(inputs), 2)))

    session, batch = started({}, alike)
    assert not judged(session, batch, alike).any()
    assert "100% of held-out crashes" in session.snapshot().remarks[0]


def test_a_tenth_of_flagged_episodes_finish_and_their_crashes_are_reported():
    session, batch = started({}, size=1_000)
    safe = lines(np.tile([0.3, 0], (len(batch), 1)))
    stopped = verdicts(session, batch, safe, CHECKPOINT)
    assert stopped.mean() == pytest.approx(0.9, abs=0.03)
    outcomes = np.where(stopped, Outcome.STOPPED, Outcome.PASS)
    outcomes[np.flatnonzero(~stopped)[:7]] = Outcome.CRASH
    session.tell(results(batch, outcomes=outcomes, states=safe))
    assert re.search(f"let {(~stopped).sum()} episodes .* 7 of them", session.snapshot().remarks[0])


def test_it_retrains_when_the_crashes_double_and_a_batch_keeps_its_own_network(monkeypatch):
    sizes, train = [], PrefixClassifier.train
    monkeypatch.setattr(PrefixClassifier, "train", lambda *a: sizes.append(len(a[1])) or train(*a))
    session = session_of("seqdivfuzz", BRIEF, initial_size=400)
    play(session, 400, crashed=np.arange(400) < 20, states=lines([[0, 1]] * 20 + [[0, 0]] * 380))
    play(session, 20)
    play(session, 400)
    play(session, 19, crashed=True, states=lines([[0, 1]]))
    doubling, waiting = session.ask(1), session.ask(50)
    odd = lines(np.random.default_rng(0).random((50, 2)))
    before = verdicts(session, waiting, odd, CHECKPOINT)
    assert sizes == [20]
    session.tell(results(doubling, crashed=True))
    session.ask(1)
    assert sizes == [20, 40]
    assert 0 < before.sum() < 50
    assert np.array_equal(verdicts(session, waiting, odd, CHECKPOINT), before)


def test_paused_episodes_are_judged_while_the_network_trains(monkeypatch):
    session = session_of("seqdivfuzz", {"most_steps": 1}, initial_size=200)
    play(session, 200, crashed=np.arange(200) < 19)
    play(session, 19)
    play(session, 200)
    last_crash, paused, answers = session.ask(1), session.ask(5), []
    session.tell(results(last_crash, crashed=True))
    with ThreadPoolExecutor(1) as worker:

        def train(*arguments, train=PrefixClassifier.train):
            answers.append(worker.submit(judged, session, paused).result(timeout=60))
            return train(*arguments)

        monkeypatch.setattr(PrefixClassifier, "train", train)
        session.ask(1)
    assert np.shape(answers) == (1, 5)


def test_each_crash_meets_ten_of_each_kind_and_twice_as_many_passes_meet_ten_passes():
    pairs, alike = training_pairs(8, 100, np.random.default_rng(0))
    crashes_in_pair = (pairs < 8).sum(axis=1)
    assert np.bincount(crashes_in_pair).tolist() == [160, 80, 80]
    assert np.array_equal(alike, crashes_in_pair != 1)
    assert np.bincount(pairs[crashes_in_pair == 1].min(axis=1)).tolist() == [10] * 8


def test_episodes_that_end_before_the_checkpoint_are_remarked_on():
    session = session_of("seqdivfuzz", info={"horizon": 10 * HORIZON}, initial_size=5)
    play(session, 5)
    assert "Most episodes end by step 120" in session.snapshot().remarks[0]

import numpy as np
import pytest

from policyfuzz_services.domain.records import Origin, Outcome, Phase
from policyfuzz_services.fuzzer.entries import SlotEntries
from policyfuzz_services.fuzzer.strategies.slot_search import SlotPool, log_weights_of
from tests.fuzzer.scripted import play, results, session_of

NOTHING_IS_NOVEL = {
    "mdpfuzz-gmm": {"fresh_below": 1e-300},
    "seqdivfuzz": {"fresh_below": 1e-300},
    "curefuzz": {"novel_above": 1e9, "far_above": 1e9},
}


@pytest.fixture(params=NOTHING_IS_NOVEL)
def started(request):
    def start(slots=1, when_empty="stop", **options):
        settings = NOTHING_IS_NOVEL[request.param] | {"when_empty": when_empty}
        session = session_of(request.param, settings, initial_size=slots, **options)
        play(session, slots)
        play(session, slots)
        return session

    return start


@pytest.mark.parametrize("outcome", [Outcome.PASS, Outcome.STOPPED, Outcome.ERROR])
def test_five_refused_children_delete_the_slot(started, outcome):
    session = started()
    # The partial return of an episode that did not finish is lower, and must not count.
    returns = 0 if outcome == Outcome.PASS else -1
    parents = [play(session, 1, returns=returns, outcomes=outcome).parents[0] for _ in range(5)]
    assert parents == [0] * 5
    assert not session.ask(1)


def test_one_crash_deletes_the_slot(started):
    session = started(slots=2)
    children = play(session, 2, returns=-1, crashed=[True, False])
    assert session.ask(2).roots.tolist() == [children.roots[1]]


def test_a_worse_child_takes_the_slot_and_restores_its_tries(started):
    session = started()
    for _ in range(4):
        play(session, 1)
    child = play(session, 1, returns=-1).cases.ids[0]
    assert [play(session, 1, returns=-1).parents[0] for _ in range(5)] == [child] * 5
    assert not session.ask(1)


def test_a_low_return_fault_is_not_admitted(started):
    session = started(info={"low_return": -5})
    play(session, 1, returns=-6)
    assert session.ask(1).parents == [0]


def test_a_slot_has_one_child_in_flight(started):
    session = started(slots=10)
    first, second = session.ask(6), session.ask(6)
    assert sorted([*first.roots, *second.roots]) == list(range(10))
    assert not session.ask(6)
    session.tell(results(first))
    assert set(session.ask(10).roots) == set(first.roots)


def test_an_emptied_pool_refills(started):
    session = started(slots=3, when_empty="refill")
    play(session, 3, crashed=True)
    corpus, probes, children = (play(session, 10) for _ in range(3))
    assert (set(corpus.origins), set(corpus.phases)) == ({Origin.RANDOM}, {Phase.INITIAL})
    assert set(probes.parents) == set(children.parents) == set(corpus.cases.ids) == {9, 10, 11}


def test_a_refill_joins_the_last_slots_when_they_are_fewer_than_a_batch(started):
    session = started(slots=8, when_empty="refill", batch_size=2)
    survivor = play(session, 8, crashed=np.arange(8) > 0).roots[0]
    corpus, _, children = (play(session, 20) for _ in range(3))
    assert set(children.roots) == {survivor, *corpus.cases.ids}


def test_slots_are_drawn_by_weight_and_those_of_no_weight_last_in_any_order():
    corpus = session_of("random").ask(4)
    rng, orders = np.random.default_rng(0), []
    for _ in range(1_500):
        pool = SlotPool(5)
        pool.add(SlotEntries.of(corpus, results(corpus)), log_weights_of(np.array([9.0, 1, 0, 0])))
        orders.append(pool.select(3, rng).ids)
    shares = [np.bincount(place, minlength=4) / len(orders) for place in np.transpose(orders)]
    assert shares[0] == pytest.approx([0.9, 0.1, 0, 0], abs=0.03)
    assert shares[2] == pytest.approx([0, 0, 0.5, 0.5], abs=0.03)

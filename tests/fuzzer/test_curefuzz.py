import numpy as np
import pytest

from policyfuzz_services.fuzzer.strategies.curefuzz import Curiosity
from tests.fuzzer.scripted import HORIZON, lines, play, session_of

PUBLISHED = {"standardise": False, "return_weight": 0.1, "novel_above": 10, "far_above": 10}
# Both end where they begin, so that their divergence is zero.
ARC = np.sin(np.linspace(0, np.pi, HORIZON + 1))[:, None].round(6)
FAMILIAR, UNSEEN = ARC * [1, 0], ARC * [-2, 2]


def started(settings, count, returns=0.0, probe_states=FAMILIAR):
    session = session_of("curefuzz", settings, initial_size=count)
    play(session, count, returns=returns, states=FAMILIAR)
    play(session, count, states=probe_states)
    return session


def admitted(session, children):
    return np.isin(children.cases.ids, session.ask(5_000).parents).tolist()


def test_curiosity_falls_for_a_repeated_trajectory_and_stays_high_for_an_unseen_one():
    curiosity = Curiosity(2, 1e-2, np.random.default_rng(0))
    lengths = np.array([HORIZON + 1])
    repeated = [curiosity.observe(FAMILIAR, lengths)[0] for _ in range(100)]
    assert repeated[-1] < repeated[0] / 20
    assert curiosity.observe(UNSEEN, lengths)[0] > repeated[0]


def test_an_episode_is_scored_before_training_and_alike_in_a_group_of_any_size():
    few, many = (Curiosity(2, 1e-2, np.random.default_rng(0)) for _ in range(2))
    pair, lengths = np.concatenate([FAMILIAR, UNSEEN[:10]]), np.array([HORIZON + 1, 10])
    scores = many.observe(np.tile(pair, (200, 1)), np.tile(lengths, 200))
    assert scores == pytest.approx(np.tile(few.observe(pair, lengths), 200), rel=1e-5)


def test_a_return_that_is_ten_lower_is_drawn_e_times_as_often():
    # With 1,000 of each kind, the few that are in flight hardly change the odds.
    settings = PUBLISHED | {"tries": 100, "novel_above": 1e12}
    session = started(settings, 2_000, returns=np.arange(2_000) % 2 * -10)
    parents = np.concatenate([play(session, 40, returns=1).parents for _ in range(80)])
    assert np.mean(parents % 2) / np.mean(1 - parents % 2) == pytest.approx(np.e, rel=0.1)


@pytest.mark.parametrize("scale", [1e-3, 1e6])
def test_by_default_the_units_of_the_return_do_not_matter(scale):
    returns = np.arange(200) % 2 * -1.0
    parents = started({}, 200, returns).ask(40).parents
    assert np.mean(parents % 2) > 0.7
    assert np.array_equal(started({}, 200, returns * scale).ask(40).parents, parents)


def test_inputs_whose_probes_end_elsewhere_go_first():
    ends = np.where(np.arange(40)[:, None] < 5, 1e5, [0, 0])
    assert set(started(PUBLISHED, 40, probe_states=lines(ends)).ask(5).parents) == set(range(5))


@pytest.mark.parametrize("settings", [PUBLISHED, {}], ids=["published", "relative"])
def test_a_child_with_a_higher_return_and_the_same_end_is_admitted_only_if_novel(settings):
    session = started(settings | {"learning_rate": 1e-3}, 2_000)
    children = play(session, 4, returns=1, states=np.stack([FAMILIAR, UNSEEN] * 2))
    assert admitted(session, children) == [False, True] * 2


def test_divergence_is_measured_from_the_parents_own_final_state():
    session = started(PUBLISHED | {"novel_above": 1e12}, 1)
    parents = [play(session, 1, returns=1, states=lines([[x, 0]])).parents[0] for x in (9, 11, 20)]
    assert parents == [0, 0, 3]
    assert play(session, 1, returns=1, states=lines([[22, 0]])).parents == [3]
    assert session.ask(1).parents == [5]


def test_a_crashing_initial_input_gets_a_slot_and_a_huge_loss_does_not_overflow():
    session = session_of("curefuzz", PUBLISHED, initial_size=20)
    play(session, 20, returns=-1e9 * np.arange(20), crashed=True)
    play(session, 20)
    assert session.ask(3).parents.tolist() == [19, 18, 17]

import numpy as np
import pytest

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Origin, Phase, Proposals
from policyfuzz_services.fuzzer.strategies.gmodel import Diffusion, InputGenerator
from tests.fuzzer.scripted import QUICK, UNIT, categories, lines, play, session_of


@pytest.fixture
def weights(monkeypatch):
    """The weights of each training call, which goes ahead."""
    seen, train = [], Diffusion.train

    def spy(self, points, weights, *effort):
        seen.append(weights)
        train(self, points, weights, *effort)

    monkeypatch.setattr(Diffusion, "train", spy)
    return seen


def trained(space, inputs, weights=None, steps=300):
    generator = InputGenerator(space, 3e-4, np.random.default_rng(0))
    generator.start(inputs)
    generator.train(inputs, np.ones(len(inputs)) if weights is None else weights, steps, 25)
    return generator


def test_successive_visits_to_a_cell_lose_novelty_by_a_factor_of_e(weights):
    session = session_of("gmodel", QUICK["gmodel"] | {"round_size": 10, "novelty_weight": 1})
    # Bins are 0.4 wide, and an outlier falls into the last.
    play(session, 5, states=lines([[0, 0], [0.1, -0.1], [0.9, 0], [0.19, 0], [7, 0]]))
    play(session, 10, states=lines([[0, 0]] + [[0.21, 0]] * 9))
    session.ask(10)
    assert set(weights[0]) == {1}
    assert weights[1] - 1 == pytest.approx(np.exp([0, -1, 0, -2, -1]))
    assert weights[2] - 1 == pytest.approx(np.exp([-3, *range(0, -9, -1)]))


def test_unbounded_states_take_their_grid_from_the_first_episodes(weights):
    info = {"state_low": [-np.inf, -3.4e38], "state_high": [np.inf, 3.4e38]}
    settings = QUICK["gmodel"] | {"round_size": 8, "novelty_weight": 1}
    session = session_of("gmodel", settings, info=info)
    play(session, 4, states=lines([[100, 0], [200, 0], [110, 0], [200, 5]]))
    session.ask(8)
    assert weights[1] - 1 == pytest.approx(np.exp([0, 0, -1, 0]))


@pytest.mark.slow
@pytest.mark.parametrize(("novelty_weight", "least", "most"), [(10, 0.75, 1), (0, 0.35, 0.65)])
def test_novelty_pulls_the_samples_towards_it(novelty_weight, least, most):
    novelty = np.arange(100) % 2
    inputs = np.random.default_rng(0).normal(1.2 * novelty - 0.6, 0.05)[:, None]
    space = InputSpace(coordinates=[Coordinate.real("x", -1, 1)])
    samples = trained(space, inputs, 1 + novelty_weight * novelty).sample(300)
    assert least < np.mean(samples > 0) <= most


def test_samples_lie_near_the_cluster_that_was_learned():
    unbounded = Coordinate(name="far", kind="real", step=1)
    frozen = Coordinate.real("frozen", 0, 9).replace(frozen=True)
    coordinates = [*UNIT.coordinates, *categories(1).coordinates, unbounded, frozen]
    rng = np.random.default_rng(0)
    inputs = rng.normal([0.8, 3, 500, 4], [0.01, 0, 10, 1], (100, 4))
    reals, kinds, far, kept = trained(InputSpace(coordinates=coordinates), inputs).sample(200).T
    assert np.abs(reals - 0.8).mean() < np.abs(rng.random(200) - 0.8).mean() / 4
    assert np.mean(kinds == 3) > 0.9
    assert far.mean() == pytest.approx(500, abs=5)
    assert set(kept) <= set(inputs[:, 3])


@pytest.mark.slow
def test_a_campaign_generates_more_inputs_where_final_states_are_rare():
    def states(inputs):
        return lines(np.where(inputs > 0.75, np.sin(inputs * [1e3, 1e4]), 0))

    settings = {"novelty_weight": 30, "bins": 100, "round_size": 400, "first_steps": 100}
    session = session_of("gmodel", settings | {"round_steps": 600, "learning_rate": 1e-3})
    play(session, 200, states=states)
    assert np.mean(session.ask(200).cases.inputs > 0.75) > 0.6


def test_a_round_is_half_generated_and_half_random_and_numbers_the_generation():
    session = session_of("gmodel", QUICK["gmodel"] | {"round_size": 10})
    tests = Proposals.concatenate([play(session, 4) for _ in range(8)])
    a_round = [Origin.GENERATED] * 5 + [Origin.RANDOM] * 5
    assert tests.origins.tolist() == [Origin.RANDOM] * 5 + a_round * 2
    assert tests.generations.tolist() == [0] * 5 + [1] * 10 + [2] * 10
    assert tests.phases.tolist() == [Phase.INITIAL] * 5 + [Phase.SEARCH] * 20


@pytest.mark.parametrize(("batch_size", "round_size"), [(25, 100), (1_250, 1_250)])
def test_the_round_size_follows_the_batch_and_is_recorded(batch_size, round_size):
    assert session_of("gmodel", batch_size=batch_size).strategy.settings.round_size == round_size

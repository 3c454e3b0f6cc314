import os

import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import convert
from policyfuzz_services.agent.conversion.policy_source import PolicySource
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.walker import make_walker
from policyfuzz_services.simulation.environments.walker.course import _REACH, Lidar, make_course
from policyfuzz_services.simulation.environments.walker.stock import make_gymnasium_walker
from tests.simulation.rounding import IS_EXACT, assert_same_episode, exact_only
from tests.support.services import rollout

# The physics compiles for half a minute on first use.
pytestmark = pytest.mark.slow

WALKER = EnvironmentSpec(name="bipedal-walker")
# A quick sample by default; set it higher after a change to the walker or to its libraries.
CASES = int(os.environ.get("POLICYFUZZ_WALKER_CASES", "12"))


def varied_cases(local, count):
    return Cases.of(local.simulation.sample(WALKER, count, 5), 1_000 + np.arange(count))


def assert_stock_agrees(case, states, actions, rewards, outcome, cut_off):
    stock = make_gymnasium_walker(case.inputs[0], int(case.env_seeds[0]))
    first, _ = stock.reset()
    observations, due, terminations, *_ = zip(*map(stock.step, actions), strict=True)
    assert_same_episode(np.array(states), np.array([first, *observations]))
    assert_same_episode(np.array(rewards), np.array(due))
    if not IS_EXACT:
        return
    assert np.array([first, *observations]).tobytes() == np.array(states).tobytes()
    assert not any(terminations[:-1])
    assert terminations[-1] or cut_off
    assert (outcome == Outcome.CRASH) == stock.game_over


def assert_stock_agrees_with(local, policy, first_seed):
    every = Cases.of(local.simulation.sample(WALKER, CASES, 5), first_seed + np.arange(CASES))
    for cases in (every[start : start + 200] for start in range(0, CASES, 200)):
        results = rollout(local, WALKER, policy, cases, trajectories="all")
        for row in range(len(cases)):
            path = results.trajectories[row : row + 1]
            ending = results.outcomes[row], results.steps[row] == 300
            assert_stock_agrees(
                cases[row : row + 1], path.states, path.actions[1:], path.rewards[1:], *ending
            )


def test_episodes_equal_gymnasiums_bit_for_bit(local):
    assert_stock_agrees_with(local, local.bundled("bipedal-walker-tqc"), 1_000)


@pytest.mark.parametrize(("file", "first_seed"), [("sac.zip", 10**6), ("td3.onnx", 2 * 10**6)])
def test_so_do_those_of_third_party_policies(local, third_party, file, first_seed):
    bundle = convert(PolicySource(source=str(third_party / "walker" / file)))
    assert_stock_agrees_with(local, local.stored(bundle), first_seed)


def test_falls_under_random_actions_equal_gymnasiums(local):
    cases, rng, outcomes = varied_cases(local, CASES), np.random.default_rng(0), []
    for row in range(len(cases)):
        episodes = local.simulation.reset(WALKER, cases[row : row + 1])
        steps, actions = [episodes.first], []
        while not steps[-1].outcomes[0]:
            actions.append(
                rng.uniform(-1.2, 1.2, 4).clip(-1, 1).astype(np.float32) * (rng.random() > 0.1)
            )
            steps.append(episodes.step(np.arange(1), actions[-1][None]))
        outcomes.append(steps[-1].outcomes[0])
        states, rewards = [s.states[0] for s in steps], [s.rewards[0] for s in steps[1:]]
        assert_stock_agrees(
            cases[row : row + 1], states, actions, rewards, outcomes[-1], len(actions) == 300
        )
    assert Outcome.CRASH in outcomes


@exact_only
def test_whole_courses_and_their_lidar_equal_gymnasiums(local):
    cases, rng = varied_cases(local, 4 * CASES), np.random.default_rng(0)
    for obstacles, seed in zip(
        cases.inputs.astype(int).tolist(), cases.env_seeds.tolist(), strict=True
    ):
        course, stock = make_course(obstacles, seed), make_gymnasium_walker(obstacles, seed)
        stock.reset()
        assert course.heights == stock.terrain_y
        assert len(course.blocks) == len(stock.terrain) - 199
        # The push is drawn last, so it shows any draw too many or too few before it.
        case = Cases.of(np.array([obstacles]), seed)
        again = make_gymnasium_walker(obstacles, seed).reset()[0]
        assert make_walker(WALKER).start(case).first.states.tobytes() == again.tobytes()

        cells = rng.integers(200, size=20)
        above = np.take(course.heights, cells) + rng.uniform(0, 3, 20)
        points = np.float32(
            np.column_stack([np.take(stock.terrain_x, cells) + rng.random(20), above])
        )
        fractions = np.empty((20, 10), dtype=np.float32)
        Lidar([course]).cast(np.zeros(20, dtype=int), np.float64(points), fractions)
        assert fractions.tolist() == [stock_lidar(stock, *point) for point in points.tolist()]


def stock_lidar(stock, x, y):
    for ray, (across, down) in zip(stock.lidar, _REACH.tolist(), strict=True):
        ray.fraction = 1.0
        stock.world.RayCast(ray, (x, y), (x + across, y - down))
    return [ray.fraction for ray in stock.lidar]


def test_an_episode_is_the_same_alone_and_among_others_in_any_order(local):
    cases, agent = varied_cases(local, 6), local.bundled("bipedal-walker-tqc")
    together = rollout(local, WALKER, agent, cases).trajectory_hashes.tolist()
    alone = [rollout(local, WALKER, agent, cases[[row]]).trajectory_hashes[0] for row in (5, 2)]
    assert alone == [together[5], together[2]]
    assert len(set(together)) == 6


def test_the_descriptor_is_the_mean_size_of_the_hip_angles(local):
    agent, cases = local.bundled("bipedal-walker-tqc"), varied_cases(local, 2)
    results = rollout(local, WALKER, agent, cases, trajectories="all", descriptors=True)
    states = results.trajectories[1:].states
    assert results.descriptors[1] == pytest.approx(
        np.abs(states[1:, [4, 9]]).mean(axis=0), rel=1e-5
    )

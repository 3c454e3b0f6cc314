"""The walker's compiled physics against Box2D's, where ordinary episodes seldom go."""

import ctypes

import numba
import numpy as np
import pytest

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.simulation.environments.walker.course import MOST_BLOCKS, make_course
from policyfuzz_services.simulation.environments.walker.mechanics.geometry import rotation_by
from policyfuzz_services.simulation.environments.walker.stock import Box2dWorlds
from policyfuzz_services.simulation.environments.walker.worlds import NumbaWorlds
from tests.simulation.rounding import assert_same_episode, exact_only


def both(cases, steps, act, disturb=lambda step, row, physics: None):
    """Returns the readings of each simulator, which go on after a fall, and the Numba worlds."""
    courses = list(map(make_course, cases.inputs.astype(int).tolist(), cases.env_seeds.tolist()))
    physics, rows, all_readings = ([], []), np.arange(len(cases)), []
    worlds = NumbaWorlds(courses, physics[0].append), Box2dWorlds(cases, physics[1].append)
    for world, handles in zip(worlds, physics, strict=True):
        rng = np.random.default_rng(0)
        readings = [world.step(rows, np.zeros((len(rows), 4), np.float32))]
        for step in range(steps):
            for row, handle in enumerate(handles):
                disturb(step, row, handle)
            readings.append(world.step(rows, np.float32(act(step, rng))))
        all_readings.append(np.array(readings))
    return *all_readings, worlds[0]


def varied(count):
    return Cases.of(np.random.default_rng(1).integers(1, 4, (count, 15)) * 1.0, np.arange(count))


@pytest.mark.slow
def test_walkers_thrown_into_the_obstacles_move_as_in_box2d():
    def throw(step, row, physics):
        if step % 40 == 0:
            physics.kick((3 + row, 6 - row % 5 * 4, 0), False)
        if step == 30:
            physics.change_mass("shin_2", 0.2, 1.5, (0.01, -0.02, 0))
            physics.change_friction(lambda friction: friction * row / 20, ["ground", "hull"])

    # More than one block of lanes, and not a whole number of vectors.
    compiled, stock, _ = both(varied(35), 120, lambda _, rng: rng.uniform(-1, 1, (35, 4)), throw)
    assert_same_episode(compiled, stock)
    assert compiled[-1, :, -1].mean() > 0.5 and compiled[:, :, -3].max() > 30


@pytest.mark.slow
@exact_only
def test_a_walker_at_rest_falls_asleep_as_in_box2d():
    compiled, stock, _ = both(varied(3), 400, lambda step, _: np.full((3, 4), -0.5 * (step < 30)))
    assert_same_episode(compiled, stock)
    assert (compiled[:, :, 1:4] == 0).all(axis=2).any()


@exact_only
def test_the_sine_and_the_cosine_are_the_c_library_s():
    @numba.njit
    def rotations(angles):
        return [rotation_by(angle) for angle in angles]

    library, rng = ctypes.CDLL("libm.so.6"), np.random.default_rng(0)
    library.sinf.restype = library.cosf.restype = ctypes.c_float
    quarters = np.float32(np.arange(-76, 77) * np.pi / 4)
    # Here the reduction must round once, as a fused multiply-add does.
    hard = [float.fromhex(text) for text in ("0x1.1475b6p+4", "0x1.78edb2p+4", "0x1.d0f4aap+5")]
    drawn = rng.uniform(-1, 1, 20_000) * 10 ** rng.uniform(-6, 2, 20_000)
    angles = np.float32([*quarters, *np.nextafter(quarters, 0), *hard, *drawn])
    due = [complex(library.cosf(x), library.sinf(x)) for x in map(ctypes.c_float, angles)]
    assert rotations(angles) == due


@pytest.mark.parametrize("kind", [1, 2, 3])
def test_every_course_fits_its_arrays(kind):
    counts = [len(make_course([kind], seed).blocks) for seed in range(200)]
    assert max(counts) <= MOST_BLOCKS - 8

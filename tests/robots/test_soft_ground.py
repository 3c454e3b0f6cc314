"""Soft ground lets a robot sink by the stated depth, whatever decides its contacts."""

import numpy as np
import pytest

from policyfuzz_services.domain.errors import SetupError
from tests.robots.stool import HEIGHT, PLANE, SEAT, Stool, legs, plain_loop, scene, wiggle
from tests.robots.test_contacts_and_motors import SOFT, floor, with_pairs

SINK = 0.012
MAT = {"kind": "soft_ground", "sink": SINK}
# A larger foot would reach the next tile as it sinks, and be carried by both.
SMALL_FEET = scene(parts=SEAT + legs(shape='pos="0 0 -.28" size=".02"'))


@pytest.fixture
def stool(local, tmp_path):
    return Stool(local, tmp_path, start={"height": HEIGHT})


def test_soft_ground_gives_the_episode_of_a_plain_loop(stool):
    def with_contacts(impedance, option="", friction=1.0):
        ratio = impedance / 0.95
        contact = f'solimp="{impedance} {impedance}" solref="{0.02 / ratio} {np.sqrt(ratio)}"'
        geoms = f'<default><geom {contact} friction="{friction}"/></default>'
        return scene(more=geoms, option=option)

    hard = with_contacts(0.95)
    # With one impedance at all depths, the depth at rest grows with the odds against it.
    factor = 1 + SINK / (HEIGHT - plain_loop(hard, steps=60)[-1, 2])
    option = f'cone="elliptic" impratio="{factor}"'
    soft = with_contacts(0.95 / (0.95 + factor * 0.05), option, np.sqrt(2 / np.pi))
    seen = stool.run(hard, [MAT], wiggle)
    np.testing.assert_allclose(seen, plain_loop(soft, wiggle), atol=1e-5)
    assert np.abs(seen - plain_loop(hard, wiggle)).max() > SINK


@pytest.mark.parametrize(
    ("text", "others"),
    [
        (scene(), []),
        (scene(parts=SEAT + legs(SOFT), option='solmix="series"'), []),
        (scene(parts=SEAT + legs('priority="1" solimp=".9 .95 .023"')), []),
        (scene(floor('priority="1" solref="-4000 -120"'), option='cone="elliptic"'), []),
        (with_pairs(scene(), 0.5), []),
        (scene(more='<option><flag override="enable"/></option>'), []),
        (scene(), [{"kind": "friction", "value": 0.4, "only": "floor"}]),
        (SMALL_FEET, [{"kind": "steps", "height": -0.05}]),
        (with_pairs(SMALL_FEET, 0.5), [{"kind": "steps", "height": -0.05}]),
    ],
    ids=[
        "plain",
        "series",
        "feet",
        "floor",
        "pairs",
        "override",
        "friction",
        "tiles",
        "tile pairs",
    ],
)
def test_the_standing_robot_sinks_by_the_stated_depth(stool, text, others):
    hard, soft = (stool.run(text, each)[-1, 2] for each in (others, [MAT, *others]))
    assert hard - soft == pytest.approx(SINK, rel=0.04)


def test_feet_do_not_creep_on_soft_ground(stool):
    pulled = [{"kind": "friction", "value": 0.4}, {"kind": "push", "force_y": 5}]
    sideways = stool.run(scene(), [MAT, *pulled], steps=100)[:, 1]
    assert 0 < sideways[100] - sideways[50] < 0.002


@pytest.mark.parametrize(
    ("cone", "share", "slides"),
    [("pyramidal", 0.68, False), ("pyramidal", 0.9, True), ("elliptic", 0.9, False)],
)
def test_soft_ground_grips_as_the_scenes_own_cone_does(stool, cone, share, slides):
    # Halfway between an axis of the pyramid and a diagonal.
    x, y = share * 0.2 * 4.8 * 9.81 * np.array([np.sin(np.pi / 8), np.cos(np.pi / 8)])
    pulled = [{"kind": "friction", "value": 0.2}, {"kind": "push", "force_x": x, "force_y": y}]
    for mats in ([], [MAT | {"sink": 1e-6}], [MAT | {"sink": 0.002}] * 2):
        sideways = stool.run(scene(option=f'cone="{cone}"'), [*mats, *pulled], steps=100)[:, 1]
        assert (sideways[100] - sideways[50] > 0.1) == slides


def test_a_load_sinks_deeper_and_the_ground_hardens_again(stool):
    load = {"kind": "mass", "add": 4.8}
    heights = stool.run(scene(), [MAT | {"lasts": 40}, load], steps=80)[:, 2]
    assert heights[80] - heights[40] == pytest.approx(2 * SINK, rel=0.04)


def test_soft_ground_is_refused_for_a_fixed_robot(local, tmp_path):
    fixed = Stool(local, tmp_path, task="manipulation", base="fixed")
    with pytest.raises(SetupError, match="does not stand on the ground"):
        fixed.run(scene(PLANE), [MAT])

"""Each kind of disturbance gives the episode of a plain loop that applies it by hand."""

import math
from contextlib import closing

import gymnasium
import mujoco
import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from policyfuzz.plugins import ObservationDisturbance, Parameter, PhysicalDisturbance, Physics
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.environment import FrameSelection
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.randomness import EpisodeNoise, splitmix64
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.physics.planar import LanderPhysics
from policyfuzz_services.rollout.disturbances.base import BatchContext
from policyfuzz_services.rollout.disturbances.declared import DeclaredDisturbance
from policyfuzz_services.simulation.environments.walker.stock import make_gymnasium_walker
from tests.rollout import pilots
from tests.simulation.rounding import exact_only
from tests.support.services import rollout

SEED, HORIZON, AT, LASTS = 7, 40, 5, 12
WINDOW = {"at": AT, "lasts": LASTS}
STEADY = {"terminate_when_unhealthy": False}
SETUPS = {
    "Hopper-v5": (pilots.hop, STEADY),
    "Ant-v5": (pilots.crawl, STEADY),
    "CartPole-v1": (pilots.balance, {}),
    "MountainCar-v0": (pilots.swing, {}),
    "LunarLander-v3": (pilots.land, {"continuous": True}),
    "BipedalWalker-v3": (pilots.stride, {}),
}


def disturbed(services, name, disturbances, pilot=None, inputs=(SEED,), **needs):
    pilot, arguments = SETUPS.get(name, (pilot, {}))
    env = {"name": name, "arguments": arguments, "horizon": HORIZON, "disturbances": disturbances}
    policy = services.stored(function_bundle(f"{pilots.__name__}:{pilot.__name__}"))
    cases = Cases.of(np.array([inputs], dtype=float), SEED)
    results = rollout(services, env, policy, cases, trajectories="all", **needs)
    assert results.errors == [""]
    return results.trajectories.states


class ByHand:
    """A plain loop. `switch` is called when the disturbance begins and when it ends."""

    def __init__(self, name, **hooks):
        self.pilot, arguments = SETUPS[name]
        self.env = gymnasium.make(name, max_episode_steps=HORIZON, **arguments)
        self.core, self.hooks = self.env.unwrapped, hooks
        self.seen, self.chosen = [], []
        self.noise = EpisodeNoise(
            splitmix64(splitmix64(np.array([SEED], np.uint64)) ^ xxh3_64_intdigest(b"it"))
        )

    def call(self, hook, value=None):
        return self.hooks[hook](self, value) if hook in self.hooks else value

    def states(self):
        observation, states = self.env.reset(seed=SEED)[0], []
        for self.step in range(HORIZON + 1):
            self.on = AT <= self.step < AT + LASTS
            observation = self.call("kick", observation)
            states.append(observation)
            if self.step == HORIZON:
                break
            self.seen.append(observation)
            self.chosen.append(self.pilot(self.call("observe", observation)))
            if self.step in (AT, AT + LASTS):
                self.call("switch")
            observation, _, terminated, *_ = self.env.step(self.call("act", self.chosen[-1]))
            if terminated:
                states.append(observation)
                break
        return np.array(states, dtype=np.float32)

    def normal(self, size):
        return self.noise.normal(np.arange(1), size)[0]

    def uniform(self):
        return self.noise.uniform(np.arange(1), 1)[0, 0]


def observation_noise(loop, seen):
    return seen + loop.on * 0.05 * loop.normal(11)


def action_noise(loop, action):
    return np.clip(action + loop.on * 0.2 * loop.normal(3), -1, 1).astype(np.float32)


def random_choice(loop, action):
    is_random, choice = loop.uniform() < 0.5, int(2 * loop.uniform())
    return choice if is_random and loop.on else action


def held(loop, value):
    if not (loop.uniform() < 0.6 and loop.on):
        loop.last = value
    return loop.last


def scaled(field, index, factor, constants=False):
    def switch(loop, _):
        model = loop.core.model
        values = getattr(model, field)
        if loop.on:
            loop.before = values.copy()
            values[index] *= factor
        else:
            values[:] = loop.before
        if constants:
            mujoco.mj_setConst(model, mujoco.MjData(model))

    return switch


def push(loop, _):
    loop.core.data.body("thigh").xfrc_applied[:3] = (30, 0, 10) if loop.on else 0


def kick(at, *velocity):
    def apply(loop, observation):
        if loop.step != at:
            return observation
        loop.core.data.qvel[: len(velocity)] += velocity
        return loop.core._get_obs()

    return apply


def payload(loop, _):
    model = loop.core.model
    torso = model.body("torso")
    if loop.on:
        loop.before = torso.mass.copy(), torso.ipos.copy()
        torso.mass, torso.ipos = torso.mass + 2, torso.ipos + np.array([0.05, 0, 0])
        model.body_sameframe[:] = model.geom_sameframe[:] = 0
    else:
        torso.mass, torso.ipos = loop.before
    mujoco.mj_setConst(model, mujoco.MjData(model))


def heavier(loop, _):
    torso = loop.core.model.body("torso")
    torso.inertia = torso.inertia * (2 if loop.on else 0.5)
    scaled("body_mass", torso.id, 2, constants=True)(loop, _)


def uphill(loop, _):
    angle = math.radians(10) * loop.on
    loop.core.model.opt.gravity = (-9.81 * math.sin(angle), 0, -9.81 * math.cos(angle))


def attribute(name, usual, changed):
    return lambda loop, _: setattr(loop.core, name, changed if loop.on else usual)


def push_lander(loop, action):
    if loop.on:
        loop.core.lander.ApplyForceToCenter((20, -5), True)
    return action


def tilt_world(loop, _):
    angle = math.radians(10) * loop.on
    loop.core.world.gravity = (-10 * math.sin(angle), -10 * math.cos(angle))


def slippery(loop, _):
    for fixture in (f for body in loop.core.world.bodies for f in body.fixtures):
        fixture.friction *= 0.25 if loop.on else 4
    for contact in loop.core.world.contacts:
        contact.ResetFriction()


def laden(loop, _):
    hull = loop.core.hull
    mass, factor = hull.massData, 2 if loop.on else 0.5
    mass.mass, mass.I = mass.mass * factor, mass.I * factor
    hull.massData = mass


def kick_lander(loop, observation):
    if loop.step != AT:
        return observation
    for body in (loop.core.lander, *loop.core.legs):
        body.linearVelocity = (body.linearVelocity.x + 2, body.linearVelocity.y)
    observation[2] = loop.core.lander.linearVelocity.x * (600 / 30 / 2) / 50
    return observation


HOPPER = "Hopper-v5"
KINDS = [
    (HOPPER, "observation_noise", {"deviation": 0.05}, {"observe": observation_noise}),
    (HOPPER, "action_noise", {"deviation": 0.2}, {"act": action_noise}),
    ("CartPole-v1", "action_noise", {"chance": 0.5}, {"act": random_choice}),
    (
        HOPPER,
        "observation_bias",
        {"by": 0.1, "only": ["leg angle", 5]},
        {"observe": lambda loop, seen: seen + loop.on * 0.1 * np.isin(np.arange(11), (3, 5))},
    ),
    (
        HOPPER,
        "observation_delay",
        {"by": "56ms"},
        {"observe": lambda loop, seen: loop.seen[max(0, loop.step - 7 * loop.on)]},
    ),
    (HOPPER, "observation_dropout", {"chance": 0.6}, {"observe": held}),
    (HOPPER, "action_dropout", {"chance": 0.6}, {"act": held}),
    (
        HOPPER,
        "action_delay",
        {"by": 7},
        {"act": lambda loop, a: ([0 * a] * 7 + loop.chosen)[-8] if loop.on else a},
    ),
    (
        "CartPole-v1",
        "action_delay",
        {"by": 7},
        {"act": lambda loop, _: loop.chosen[max(0, loop.step - 7 * loop.on)]},
    ),
    (
        HOPPER,
        "action_scale",
        {"by": 0, "only": "leg_joint"},
        {"act": lambda loop, action: action * np.float32([1, not loop.on, 1])},
    ),
    (
        "CartPole-v1",
        "attribute",
        {"path": "force_mag", "value": 4},
        {"switch": attribute("force_mag", 10.0, 4)},
    ),
    (
        HOPPER,
        "attribute",
        {"path": "model.geom_size[4][0]", "scale": 1.5},
        {"switch": scaled("geom_size", (4, 0), 1.5)},
    ),
    (HOPPER, "push", {"body": "thigh", "force_x": 30, "force_z": 10}, {"switch": push}),
    (HOPPER, "kick", {"velocity_x": 0.5, "at": AT}, {"kick": kick(AT, 0.5)}),
    (HOPPER, "kick", {"velocity_x": 0.5, "at": 0}, {"kick": kick(0, 0.5)}),
    ("Ant-v5", "kick", {"velocity_x": 1, "velocity_y": -2, "at": AT}, {"kick": kick(AT, 1, -2)}),
    (HOPPER, "friction", {"scale": 0.01}, {"switch": scaled("geom_friction", np.s_[:, 0], 0.01)}),
    (HOPPER, "mass", {"body": "torso", "add": 2, "shift_x": 0.05}, {"switch": payload}),
    (HOPPER, "mass", {"scale": 2}, {"switch": heavier}),
    (HOPPER, "motor_strength", {"scale": 0.5}, {"switch": scaled("actuator_gear", ..., 0.5)}),
    (HOPPER, "damping", {"scale": 9, "only": "leg_joint"}, {"switch": scaled("dof_damping", 4, 9)}),
    (HOPPER, "slope", {"degrees": 10}, {"switch": uphill}),
    ("LunarLander-v3", "push", {"force_x": 20, "force_y": -5}, {"act": push_lander}),
    ("LunarLander-v3", "kick", {"velocity_x": 2, "at": AT}, {"kick": kick_lander}),
    ("LunarLander-v3", "slope", {"degrees": 10}, {"switch": tilt_world}),
    ("BipedalWalker-v3", "friction", {"scale": 0.25}, {"switch": slippery}),
    ("BipedalWalker-v3", "mass", {"scale": 2}, {"switch": laden}),
]


def declared(kind, keys):
    return {"it": {"kind": kind, **({} if kind == "kick" else WINDOW), **keys}}


@pytest.mark.parametrize(
    ("name", "kind", "keys", "hooks"), KINDS, ids=[f"{k[1]}-{k[0]}" for k in KINDS]
)
def test_a_kind_gives_the_episode_of_a_plain_loop(local, name, kind, keys, hooks):
    states = disturbed(local, name, declared(kind, keys))
    np.testing.assert_array_equal(states, ByHand(name, **hooks).states())
    assert not np.array_equal(states, ByHand(name).states())


@pytest.mark.parametrize(
    ("name", "module", "constants"),
    [
        ("BipedalWalker-v3", "bipedal_walker", ["MOTORS_TORQUE"]),
        ("LunarLander-v3", "lunar_lander", ["MAIN_ENGINE_POWER", "SIDE_ENGINE_POWER"]),
    ],
)
def test_weak_motors_in_box2d_are_those_of_smaller_constants(
    local, monkeypatch, name, module, constants
):
    states = disturbed(local, name, {"it": {"kind": "motor_strength", "scale": 0.5}})
    usual, module = ByHand(name).states(), getattr(gymnasium.envs.box2d, module)
    for constant in constants:
        monkeypatch.setattr(module, constant, getattr(module, constant) / 2)
    np.testing.assert_array_equal(states, ByHand(name).states())
    assert not np.array_equal(states, usual)


@pytest.mark.parametrize("only", ["ground", ["leg_1", "leg_2"]])
@pytest.mark.parametrize(
    ("change", "due"), [(lambda _: 0.9, 0.9), (lambda f: f / 2, 0.02**0.5 / 2)]
)
def test_friction_in_box2d_is_that_of_the_contacts(only, change, due):
    with gymnasium.make("LunarLander-v3") as env:
        env.reset(seed=0)
        core, physics = env.unwrapped, LanderPhysics(env.unwrapped)
        while not (touching := [e.contact for e in core.legs[0].contacts if e.contact.touching]):
            core.step(0)
        assert physics.friction() == pytest.approx(touching[0].friction)
        physics.change_friction(change, [only] if isinstance(only, str) else only)
        assert touching[0].friction == pytest.approx(due)


PHYSICAL = {
    "shove": {"kind": "push", "force_x": 40, **WINDOW},
    "jolt": {"kind": "kick", "velocity_x": -1, "at": 20},
    "ice": {"kind": "friction", "scale": 0.3, "at": 10},
    "load": {"kind": "mass", "add": 1, "shift_x": 0.1},
    "weak": {"kind": "motor_strength", "scale": 0.6, "only": ["knee_1"]},
    "hill": {"kind": "slope", "degrees": 5},
    "drag": {"kind": "attribute", "path": "hull.linearDamping", "value": 0.5, **WINDOW},
}


@pytest.mark.slow
@exact_only
@pytest.mark.parametrize(
    "names", [*([name] for name in PHYSICAL), list(PHYSICAL)[:-1], list(PHYSICAL)], ids=str
)
def test_the_built_in_walker_is_disturbed_as_gymnasium_s(local, monkeypatch, names):
    disturbances, obstacles = {name: PHYSICAL[name] for name in names}, [1, 2, 3] * 5
    states = disturbed(local, "bipedal-walker", disturbances, pilots.stride, obstacles)

    def stock():
        env = make_gymnasium_walker(obstacles, SEED)
        own = env.reset
        env.reset = lambda **_: own()
        return env

    monkeypatch.setattr(pilots, "stock", stock, raising=False)
    env = {"name": f"{pilots.__name__}:stock", "horizon": HORIZON, "crash": "terminated"}
    policy = local.stored(function_bundle(f"{pilots.__name__}:stride"))
    for each, is_same in ((disturbances, True), ({}, False)):
        case = Cases.of(np.zeros((1, 1)))
        due = rollout(local, env | {"disturbances": each}, policy, case, trajectories="all")
        assert np.array_equal(states, due.trajectories.states) == is_same


def test_the_built_in_car_takes_gymnasium_s_constants(local):
    def start(loop, observation):
        if not loop.step:
            loop.core.state = observation = np.array([-0.5, 0.0])
        return observation.astype(np.float32)

    weak = declared("attribute", {"path": "force", "scale": 0.5})
    states = disturbed(local, "mountain-car", weak, pilots.swing, (-0.5, 0))
    by_hand = ByHand("MountainCar-v0", kick=start, switch=attribute("force", 0.001, 0.0005))
    np.testing.assert_array_equal(states, by_hand.states())


def test_disturbances_apply_in_the_order_written(local):
    bias = {"kind": "observation_bias", "by": 1, "at": 3}
    late = {"kind": "observation_delay", "by": 2}
    for order, first_biased in (({"a": bias, "b": late}, 5), ({"a": late, "b": bias}, 3)):
        true = disturbed(local, HOPPER, order)
        seen = disturbed(local, HOPPER, order, seen=True)
        offsets = seen[:, 0] - true[np.maximum(np.arange(len(true)) - 2, 0), 0]
        assert offsets.round(3).tolist() == [0] * first_biased + [1] * (len(true) - first_biased)


def test_overlapping_changes_of_one_quantity_are_each_undone(local):
    def switch(loop, action):
        factors = {5: 0.5, 10: 0.125, 17: 0.25, 30: 1}
        if loop.step in factors:
            loop.core.model.actuator_gear[:, 0] = 200 * factors[loop.step]
        return action

    both = declared("motor_strength", {"scale": 0.5})
    both["later"] = {"kind": "motor_strength", "scale": 0.25, "at": 10, "lasts": 20}
    np.testing.assert_array_equal(
        disturbed(local, HOPPER, both), ByHand(HOPPER, act=switch).states()
    )


def test_noise_has_its_deviation_and_depends_on_the_case_alone(services):
    noisy = {"it": {"kind": "observation_noise", "deviation": {"range": [0.1, 0.1]}}}
    env = {"name": HOPPER, "arguments": STEADY, "horizon": HORIZON, "disturbances": noisy}
    policy = services.stored(function_bundle(f"{pilots.__name__}:hop"))
    cases = Cases.of(np.full((8, 1), 0.1), np.arange(8))
    true, seen = (
        rollout(services, env, policy, cases, trajectories="all", seen=each)
        for each in (False, True)
    )
    noise = (seen.trajectories.states - true.trajectories.states).reshape(8, -1)
    assert noise.std() == pytest.approx(0.1, rel=0.05)
    assert np.abs(np.corrcoef(noise) - np.eye(8)).max() < 0.2
    assert rollout(services, env, policy, cases[5:6]).trajectory_hashes == true.trajectory_hashes[5]


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("CartPole-v1", {"kind": "push", "force_x": 1}, "'it' of the kind 'push'.* no bodies"),
        ("mountain-car", {"kind": "friction", "scale": 2}, "kind 'friction'.* no friction"),
        ("LunarLander-v3", {"kind": "damping", "scale": 2}, "kind 'damping'.* no damping"),
        ("LunarLander-v3", {"kind": "push", "force_z": 2}, "takes no force_z"),
        (HOPPER, {"kind": "pusch"}, "no such kind.*push"),
        (HOPPER, {"kind": "push", "body": "torzo", "force_x": 1}, "no body 'torzo'.*torso"),
        (HOPPER, {"kind": "push", "forcex": 1}, "takes no 'forcex'.*force_x"),
        (HOPPER, {"kind": "push", "force_x": [1, 2]}, "write {range: "),
        (HOPPER, {"kind": "push", "force_x": 1, "at": "20s"}, "would never act"),
        (HOPPER, {"kind": "push", "force_x": 1, "lasts": "1ms"}, "would never act"),
        (HOPPER, {"kind": "push", "force_x": 1, "at": 0.5}, "whole number of steps"),
        (HOPPER, {"kind": "kick", "velocity_y": 1}, "cannot move along y"),
        (HOPPER, {"kind": "mass", "add": {"range": [-9, 0]}}, "leave no mass"),
        (HOPPER, {"kind": "friction", "scale": 1, "value": 1}, "only one of"),
        (HOPPER, {"kind": "action_dropout", "chance": 5}, "from 0 to 1"),
        (HOPPER, {"kind": "action_delay", "by": 5_000}, "from 0 to 1000"),
        (HOPPER, {"kind": "attribute", "path": "model.opt.gravty", "add": 1}, "gravity"),
        ("CartPole-v1", {"kind": "action_noise", "deviation": 1}, "give chance instead"),
        ("CartPole-v1", {"kind": "action_scale", "by": 2}, "no meaning for actions"),
    ],
)
def test_what_cannot_work_is_refused_by_name(local, name, keys, said):
    with pytest.raises(SetupError, match=said):
        local.simulation.describe(EnvironmentSpec(name=name, disturbances={"it": keys}))


@pytest.mark.parametrize(
    "name", ["LunarLander-v3", pytest.param("bipedal-walker", marks=pytest.mark.slow)]
)
def test_a_film_marks_the_steps_on_which_a_disturbance_acts(local, name):
    env = EnvironmentSpec(name=name, disturbances={"it": {"kind": "push", "force_x": 9, **WINDOW}})
    info = local.simulation.describe(env)
    actions = np.zeros((HORIZON, *info.spaces.action.shape), info.spaces.action.dtype)
    case = Cases.of(info.input_space.low[None])
    footage = local.simulation.film(env, case, actions, FrameSelection(most_per_second=50))
    with closing(footage.pictures) as pictures:
        is_framed = [picture[1, 1].tolist() == [200, 30, 30] for picture in pictures]
    assert np.flatnonzero(is_framed).tolist() == list(range(AT, AT + 21))


class Saturation(ObservationDisturbance):
    parameters = {"limit": Parameter(neutral=1e9, least=0)}  # noqa: RUF012

    def disturb(self, rows, values):
        limit = self.column("limit", rows)
        return values.clip(-limit, limit)


class WeakCart(PhysicalDisturbance):
    """A plug-in whose `apply` returns a function, which nothing needs to call."""

    parameters = {"force": Parameter(neutral=10)}  # noqa: RUF012

    def apply(self, physics, values):
        results = [physics.set_attribute("force_mag", each) for each in (1, values["force"])]
        return lambda: [result() for result in reversed(results)]


def saturate(loop, seen):
    return seen.clip(-0.05, 0.05) if loop.on else seen


@pytest.mark.parametrize(
    ("name", "kind", "keys", "hooks"),
    [
        (HOPPER, "Saturation", {"limit": 0.05}, {"observe": saturate}),
        ("CartPole-v1", "WeakCart", {"force": 4}, {"switch": attribute("force_mag", 10.0, 4)}),
    ],
)
def test_a_plug_in_adds_a_kind(local, tmp_path, monkeypatch, name, kind, keys, hooks):
    (metadata := tmp_path / "kinds-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: kinds\nVersion: 1\n")
    entry = f"[policyfuzz.disturbances]\n{kind.lower()} = {__name__}:{kind}\n"
    (metadata / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(tmp_path)
    states = disturbed(local, name, declared(kind.lower(), keys))
    np.testing.assert_array_equal(states, ByHand(name, **hooks).states())


def test_physics_that_cannot_restore_its_values_is_refused():
    class Forgetful(Physics):
        def push(self, body, force):
            pass

    spec = DisturbanceSpec(kind="push", force_x=1)
    context = BatchContext(
        spaces=None,
        horizon=9,
        observation_groups={},
        action_groups={},
        seeds=np.zeros(1, np.uint64),
    )
    with pytest.raises(SetupError, match="restore"):
        DeclaredDisturbance("it", spec, Clock(0.1)).try_out(Forgetful(), lambda seeds: context)

"""Attribute paths, initial states and the first observation, against a plain Gymnasium loop."""

import collections
import dataclasses
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import LIVE_PREFIX, EnvironmentSpec, InputSpec
from policyfuzz_services.physics.attributes import AttributePath
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.allowlist import Allowlist
from policyfuzz_services.simulation.environments.gymnasium.inputs import DeclaredInputs
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import SharedObjects
from policyfuzz_services.simulation.environments.registry import make_environment

SEED = 3
SETTINGS = {"physics": {"drag": 1.0}}
Pair = collections.namedtuple("Pair", "left right")
# One for all tests, since finding the shared objects takes a walk over the whole heap.
SHARED = SharedObjects()


@dataclasses.dataclass(frozen=True)
class Motor:
    power: float = 1.0


class Toy(gymnasium.Env):
    observation_space = spaces.Box(-99, 99, (2,), np.float32)
    action_space = spaces.Discrete(2)
    masses = [1.0, 2.0]  # noqa: RUF012 (shared on purpose)

    def __init__(self, start=lambda env: np.zeros(2, np.float32)):
        self._start = start
        self.grid, self.rows = np.zeros((2, 3)), [[0.0, 0.0], [0.0, 0.0]]
        self.row = self.grid[1]
        self.counts, self.limits, self.pair = np.zeros(2, np.uint8), (0.0, 1.0), Pair(0.0, 0.0)
        self.config = {"wind": 0.0, "a.b": 0.0, 3: 0.0, (0, 1): 0.0}
        self.settings, self.parts = SETTINGS, [{"settings": SETTINGS}]
        self.motor, self.speed, self.mode, self.on = Motor(), 8, "slow", False
        self._bias, self._lock = np.zeros(2), threading.Lock()

    @property
    def bias(self):
        return self._bias.copy()

    @bias.setter
    def bias(self, value):
        self._bias = value

    @property
    def size(self):
        return np.ones(2)

    def reset(self, *, seed=None):
        super().reset(seed=seed)
        return self._start(self), {"gust": getattr(self, "gust", None)}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, False, False, {}


def started(env, value, **place):
    """Returns the unwrapped environment, the first observation and the first info."""
    env = gymnasium.make(env) if isinstance(env, str) else env
    inputs = DeclaredInputs({"x": InputSpec(choices=[value], **place)})
    start = inputs.start(np.zeros(1), SEED)
    dataclasses.replace(start, shared_before=SHARED, shared_after=SHARED).install(env)
    return env.unwrapped, *env.reset(seed=SEED)


def plain(name):
    env = gymnasium.make(name)
    env.reset(seed=SEED)
    return env.unwrapped


def observations(env, action, steps=15):
    return np.array([env.step(action)[0] for _ in range(steps)])


@pytest.mark.parametrize(
    ("path", "read", "expected"),
    [
        ("grid[1][0]", lambda env: env.row.tolist(), [0.5, 0, 0]),
        ("grid[1, -1]", lambda env: env.grid.tolist(), [[0, 0, 0], [0, 0, 0.5]]),
        ("grid.0.1", lambda env: env.grid.tolist(), [[0, 0.5, 0], [0, 0, 0]]),
        ("rows[1, 0]", lambda env: env.rows, [[0, 0], [0.5, 0]]),
        ("limits[-1]", lambda env: env.limits, (0, 0.5)),
        ("pair.right", lambda env: env.pair._asdict(), {"left": 0, "right": 0.5}),
        ("config[wind]", lambda env: env.config["wind"], 0.5),
        ('config["wind"]', lambda env: env.config["wind"], 0.5),
        ("config.wind", lambda env: env.config["wind"], 0.5),
        ("config['a.b']", lambda env: env.config["a.b"], 0.5),
        ("config[3]", lambda env: env.config[3], 0.5),
        ("config[0, 1]", lambda env: env.config[0, 1], 0.5),
        ("motor.power", lambda env: env.motor, Motor(0.5)),
        ("bias[1]", lambda env: env.bias.tolist(), [0, 0.5]),
        ("speed", lambda env: env.speed, 0.5),
    ],
)
def test_a_path_sets_its_one_element(path, read, expected):
    assert read(started(Toy(), 0.5, attribute=path)[0]) == expected


@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.booleans())
def test_every_spelling_of_an_index_means_what_it_does_in_python(data, shape, as_lists):
    index = tuple(data.draw(st.integers(-size, size - 1)) for size in shape)
    spellings = [
        "".join(f"[{i}]" for i in index),
        str(list(index)),
        "".join(f".{i}" for i in index),
    ]
    expected, root = np.zeros(shape), Toy()
    root.grid = expected.tolist() if as_lists else expected.copy()
    expected[index] = 7
    path = AttributePath("grid" + data.draw(st.sampled_from(spellings)))
    path.set(root, 7)
    assert np.array_equal(root.grid, expected) and path.get(root) == 7


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("sped", 1, "did you mean 'speed'"),
        ("motr.power", 1, "did you mean 'motor'"),
        ("config[wnd]", 1, "did you mean 'wind'"),
        ("grid[2]", 1, "no element 2; give an index below 2"),
        ("grid[0:2]", 1, "takes an index"),
        ("speed[0]", 1, "has no elements"),
        ("grid[len('a')]", 1, "is no path"),
        ("size[0]", 2, "lets you change"),
        ("row", 1, r"shape \(3,\); name one element"),
        ("limits", 1, r"shape \(2,\); name one element"),
        ("masses", 1, "name one element"),
        ("row", [1, 2], r"shape \(3,\)"),
        ("speed", [1, 2], "type int"),
        ("counts[0]", 1.5, "holds uint8; declare `integer: true`"),
        ("counts[0]", 300, "holds uint8"),
        ("row[0]", "1", "holds numbers"),
        ("mode", 1, "type str"),
        ("on", 0.3, "type bool"),
        ("step", 1, "type method"),
    ],
)
def test_a_wrong_path_or_value_is_refused(path, value, message):
    with pytest.raises(SetupError, match=message):
        started(Toy(), value, attribute=path)


def test_a_whole_vector_keeps_its_type():
    counts = started(Toy(), [1, 2], attribute="counts")[0].counts
    assert (counts.tolist(), counts.dtype) == ([1, 2], np.uint8)
    assert started(Toy(), [1, 2], attribute="pair")[0].pair.right == 2
    assert started(Toy(), [1, 2, 3], attribute="masses")[0].masses == [1, 2, 3]


def test_an_attribute_that_the_reset_looks_for_may_be_absent():
    assert started(Toy(), 0.5, attribute="gust")[2] == {"gust": 0.5}


def test_shared_objects_stay_as_they_were_and_the_episode_sees_its_own_everywhere():
    env = started(Toy(), 0.5, attribute="settings.physics.drag")[0]
    assert env.settings == env.parts[0]["settings"] == {"physics": {"drag": 0.5}}
    assert started(Toy(), 0.5, attribute="masses[0]")[0].masses == [0.5, 2]
    assert (SETTINGS, Toy.masses) == ({"physics": {"drag": 1}}, [1, 2])


@pytest.mark.slow
def test_episodes_side_by_side_do_not_share_what_their_factory_holds():
    held = np.zeros(2, np.float32)

    def start(env):
        env.position = held
        return env.position.copy()

    class WithOptions(Toy):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

        def step(self, action):
            return self.position.copy(), 0.0, False, False, {}

    inputs = {"x": {"range": [0, 9], "attribute": "position[1]"}}
    spec = EnvironmentSpec(name=f"{LIVE_PREFIX}env", horizon=5, crash="terminated", inputs=inputs)
    code = CodeAccess(True, {spec.name: lambda: WithOptions(start)})
    episodes = make_environment(spec, code).start(Cases.of(np.array([[1.0], [2.0]])))
    later = episodes.step(np.arange(2), np.zeros(2, int))
    assert episodes.first.states.tolist() == later.states.tolist() == [[0, 1], [0, 2]]
    assert held.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("path", "value"), [("model.opt.gravity[2]", -3.0), ("model.opt.gravity", [0, 0, -3])]
)
def test_mujocos_gravity_gives_the_episode_of_a_plain_loop(path, value):
    expected = plain("Hopper-v5")
    expected.model.opt.gravity[2] = -3
    env, action = started("Hopper-v5", value, attribute=path)[0], np.zeros(3)
    assert np.array_equal(observations(env, action), observations(expected, action))


@pytest.mark.parametrize("path", ["world.gravity[1]", "world.gravity.y"])
def test_a_box2d_vector_gives_the_episode_of_a_plain_loop(path):
    expected = plain("LunarLander-v3")
    expected.world.gravity = (0, -3)
    env = started("LunarLander-v3", -3.0, attribute=path)[0]
    assert np.array_equal(observations(env, 0), observations(expected, 0))


@pytest.mark.filterwarnings("ignore:.*latest versioned environment")
@pytest.mark.parametrize("place", [{"state": "0"}, {"state": "s"}, {"attribute": "s"}])
@pytest.mark.parametrize("name", ["FrozenLake-v1", "Taxi", "CliffWalking"])
def test_a_toy_text_state_is_the_first_observation(name, place):
    env, observation, info = started(name, 14, **place)
    expected = plain(name)
    expected.s = 14
    assert observation == 14 and env.step(1)[0] == expected.step(1)[0]
    if name == "Taxi":
        assert info["action_mask"].tolist() == expected.action_mask(14).tolist()


@pytest.mark.parametrize(("value", "message"), [(2.5, "integer: true"), (16, r"Discrete\(16\)")])
def test_a_state_that_the_environment_does_not_have_is_refused(value, message):
    with pytest.raises(SetupError, match=message):
        started("FrozenLake-v1", value, state="s")


def test_blackjacks_hands_show():
    assert started("Blackjack-v1", [1, 7], attribute="player")[1][::2] == (18, 1)
    assert started("Blackjack-v1", 9, state="dealer.0")[1][1] == 9


def scaled(env):
    env.state = np.zeros(2)
    return np.float32(env.state / 10)


def scalar(env):
    env.state = 0
    return np.float32([env.state, 1 - env.state])


def shown(env):
    env.x, env.wind = env.np_random.random(), 0.0
    return np.float32([2 * env.x, 0])


def in_place(env):
    env.state = np.zeros(2)
    env.state[:] = env.np_random.random(2)
    return np.float32(env.state)


def legal_only(env):
    env.x = 5.0
    while env.x >= 5:
        env.x = env.np_random.random()
    return np.float32([env.x, 0])


def from_a_local(env):
    env.x = x = env.np_random.random()
    return np.float32([x, 1 - x])


DRAWN = np.random.default_rng(SEED).random(2)


@pytest.mark.parametrize(
    ("start", "place", "expected"),
    [
        (scaled, {"state": "1"}, [0, 0.5]),
        (scalar, {"state": "0"}, [5, -4]),
        (shown, {"attribute": "x"}, [10, 0]),
        (shown, {"attribute": "wind"}, [2 * DRAWN[0], 0]),
        (in_place, {"state": "-1"}, [DRAWN[0], 5]),
        (in_place, {"attribute": "state[0]"}, [5, DRAWN[1]]),
    ],
)
def test_the_first_observation_is_what_the_reset_would_make_of_the_value(start, place, expected):
    env, observation, _ = started(Toy(start), 5.0, **place)
    assert observation == pytest.approx(expected)
    untouched = Toy(start)
    untouched.reset(seed=SEED)
    assert env.np_random.random() == untouched.np_random.random()


def test_a_method_whose_result_the_reset_scales_is_not_taken_for_the_observation():
    class Scaling(Toy):
        def _get_obs(self):
            return np.float32(self.state)

    def start(env):
        env.state = env.np_random.random(2)
        return env._get_obs() * 2

    assert started(Scaling(start), 5.0, state="0")[1] == pytest.approx([10, 2 * DRAWN[1]])


@pytest.mark.parametrize(
    ("env", "path"),
    [(Toy(from_a_local), "x"), (Toy(legal_only), "x"), ("LunarLander-v3", "lander.position[0]")],
)
def test_a_stale_first_observation_is_refused(env, path):
    with pytest.raises(SetupError, match=r"cannot be rebuilt.*_get_obs"):
        started(env, 5.0, attribute=path)


def on_server(allowlist, value, **place):
    inputs = {"x": {"choices": [value], **place}}
    allowlist.check(EnvironmentSpec(name="CartPole-v1", inputs=inputs))


@pytest.mark.parametrize("target", ["attribute", "state"])
@pytest.mark.parametrize("path", ["_a", " _a", "a[0]._b", "a[_b]", "a[ '_b' ]", '["_a"]', "a.0._b"])
def test_a_server_refuses_a_private_name_however_it_is_spelt(path, target):
    with pytest.raises(SetupError, match="private attribute"):
        on_server(Allowlist(), 1, **{target: path})


def test_a_server_allows_text_by_place_however_it_is_spelt():
    allowlist = Allowlist(text=["config.observation.*"])
    on_server(allowlist, "x", attribute="config[observation]['type']")
    with pytest.raises(SetupError, match=r"'config\.file'.*--allow-text"):
        on_server(allowlist, "x", attribute='config["file"]')

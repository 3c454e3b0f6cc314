"""The study's CARLA benchmark as an `Environment`, and the pictures of its videos."""

import importlib.util
import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np
from PIL import Image, ImageDraw
from pydantic import JsonValue

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, EnvironmentInfo
from policyfuzz_services.domain.errors import InfrastructureError, SetupError, missing_extra_error
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.simulation.environments.carla import acceptance, driving, scenes
from policyfuzz_services.simulation.environments.carla.episode import (
    EXTRAS,
    STATE_SIZE,
    VELOCITY,
    CarlaArguments,
    Episode,
)
from policyfuzz_services.simulation.environments.carla.servers import Server, named_servers

HORIZON = 200
_WINDOW = 33
_CUREFUZZ: dict[str, JsonValue] = {
    "standardise": False,
    "return_weight": 0.01,
    # The study compares a millionth of the curiosity with 100.
    "novel_above": 1e8,
    "far_above": 100,
    "learning_rate": 1e-6,
}
_GMODEL: dict[str, JsonValue] = {
    "round_size": 20,
    "bins": 10,
    "state_bounds": [-100, 400],
    "training_batch": 1,
    "first_steps": 10_000,
    "round_steps": 10_000,
}

_SIDE, _PIXELS_PER_METRE = 320, 6
_EGO_PIXEL = (_SIDE / 2, 0.75 * _SIDE)
_LANE_WIDTH = 4
_CAR = np.array([[2.4, 1.0], [2.4, -1.0], [-2.4, -1.0], [-2.4, 1.0]])


class Carla(Environment):
    """The driving benchmark. The input is a route, a weather and where the cars stand.

    A crash is a collision, or no arrival within the horizon.
    """

    def __init__(self, spec: EnvironmentSpec) -> None:
        """Checks the spec and that CARLA's client is installed, without connecting yet."""
        for key in ("inputs", "crash", "wrappers", "descriptor"):
            if getattr(spec, key):
                raise SetupError(f"The benchmark 'carla' takes no {key!r}; leave that out.")
        self._rules = CarlaArguments.parse(spec.arguments, "The arguments of 'carla'")
        self._step_seconds = spec.step_timeout
        if importlib.util.find_spec("carla") is None:
            raise missing_extra_error("The benchmark 'carla'", "carla")
        horizon = spec.horizon or HORIZON
        self.info = EnvironmentInfo(
            input_space=scenes.INPUTS,
            spaces=driving.SPACES,
            horizon=horizon,
            state_size=STATE_SIZE,
            state_low=[-math.inf] * STATE_SIZE,
            state_high=[math.inf] * STATE_SIZE,
            descriptor_size=2,
            extras=EXTRAS,
            repeatable=False,
            external=True,
            parallel_episodes=1,
            initial_size=100,
            nominal_rate=0.05,
            default_agent="carla-bold",
            default_validator="carla-cautious",
            strategy_settings={
                "curefuzz": _CUREFUZZ,
                "gmodel": _GMODEL,
                "seqdivfuzz": {"fresh_below": 0.1, "checkpoint": min(_WINDOW, horizon)},
                "qdfuzz": {"bounds": [[0, 15], [0, 0.5]]},
            },
        )

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draws `count` random scenes, from the spawn points of the first CARLA server."""
        (servers := named_servers()).open()
        return scenes.sample(_get_spawn_points(servers.all[0]), count, rng)

    def start(self, cases: Cases) -> Episode:
        """Borrows a server, and begins the episode of the batch's one case on it."""
        server = (servers := named_servers()).take()
        horizon = self.info.horizon
        episode = Episode(server, self._rules, horizon, self._step_seconds, servers.give_back)
        try:
            scene = scenes.Scene.of(cases.inputs[0], _get_spawn_points(server), self._rules.npcs)
            episode.begin(scene, int(cases.env_seeds[0]))
        except BaseException:
            episode.close()
            raise
        return episode

    def describe_behaviour(self, trajectories: Trajectories) -> Array:
        """Returns each episode's mean speed, and the standard deviation of its steering."""
        descriptors = np.zeros((len(trajectories), 2))
        for row, span in zip(descriptors, trajectories.spans(), strict=True):
            states, actions = trajectories.states[span][1:], trajectories.actions[span][1:]
            if len(states):
                row[:] = np.linalg.norm(states[:, VELOCITY], axis=1).mean(), actions[:, 0].std()
        return descriptors

    def examine(self, afterwards: bool) -> list[Finding]:
        """Checks each CARLA server's fitness, or with `afterwards` what was left on it."""
        return acceptance.examine(named_servers(), afterwards)

    def film(self, inputs: Array, env_seed: int, actions: Array) -> Iterator[Array]:
        """Drives a case again with recorded actions, and returns a picture of each step."""

        # All at once, since another film may be waiting for the same server.
        with closing(self.start(Cases.of(inputs[None], env_seed))) as episode:
            steps = [episode.first]
            for action in actions:
                has_ended = steps[-1].outcomes.any()
                steps.append(steps[-1] if has_ended else episode.step(np.arange(1), action[None]))
        return (_draw_observation(step.observations) for step in steps)

    @property
    def frames_per_second(self) -> float:
        return 20.0

    def close(self) -> None:
        """Releases the CARLA servers, until they are next needed."""
        named_servers().close()


def _get_spawn_points(server: Server) -> Array:
    """Returns the server's spawn points, or raises `InfrastructureError` if they are too few."""
    if not (finding := acceptance.check_spawn_points(server)).passed:
        raise InfrastructureError(finding.detail)
    return server.spawn_points


def _draw_observation(observations: Arrays) -> Array:
    """Draws an observation from above as an RGB image, with the ego facing up."""
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    pen = ImageDraw.Draw(image)
    route = _to_pixels(observations[driving.ROUTE][0])
    pen.line(route, "lightgray", _LANE_WIDTH * _PIXELS_PER_METRE, "curve")
    for x, y, x_rate, y_rate, present in observations[driving.VEHICLES][0]:
        if present:
            # A car that stands has no heading here, and is drawn like the ego.
            heading = np.arctan2(y_rate, x_rate) if np.hypot(x_rate, y_rate) > 0.1 else 0.0
            cos, sin = np.cos(heading), np.sin(heading)
            pen.polygon(_to_pixels(_CAR @ [[cos, sin], [-sin, cos]] + (x, y)), "steelblue")
    pen.polygon(_to_pixels(_CAR), "darkorange")
    return np.asarray(image)


def _to_pixels(points: Array) -> list[float]:
    """Converts points in the ego's frame, in metres, to a flat list of pixel coordinates."""
    return list((points[:, ::-1] * (1, -1) * _PIXELS_PER_METRE + _EGO_PIXEL).ravel().tolist())

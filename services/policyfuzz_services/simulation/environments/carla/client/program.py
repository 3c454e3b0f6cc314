"""The client that owns a server: its settings, its Traffic Manager, its actors and every tick."""

import itertools
import math
import random
import socket
import time
from collections import deque
from contextlib import suppress
from typing import Any

import carla
from carla import command

from policyfuzz_services.simulation.environments.carla import FOLLOW_LANE, LEFT, RIGHT, STRAIGHT
from policyfuzz_services.simulation.environments.carla.client import connection

_Pose = list[float]
"""x, y, z and yaw, in metres and degrees."""
_Route = list[list[float]]

_TOWN = "Town01"
_TICK_SECONDS = 0.05
_FOLLOWING_GAP = 2.0
_FIRST_FRAME_SECONDS, _FIRST_FRAME_TRIES = 1.0, 60

_EGO_MODEL = "vehicle.lincoln.mkz_2017"
# Above the pose, since a vehicle that touches the road is refused; the second is the retry.
_LIFTS = (0.2, 0.5)
_SUBSCRIBING_SECONDS = _LATE_EVENT_SECONDS = 0.02

_WAYPOINT_SPACING = 2.0
_TURN_DEGREES = 35.0


class _WorldClient:
    """Answers the simulation's calls on one server."""

    def __init__(self) -> None:
        self._traffic: Any = None
        self._actors: _EpisodeActors | None = None

    def connect(self, address: str) -> str | None:
        """Connects to the server, and returns its version, or None if nothing answers."""
        try:
            self._client = connection.connect(address)
            return self.greet()
        except RuntimeError:
            return None

    def greet(self) -> str:
        """Returns the server's version, as proof that it still answers."""
        return connection.greet(self._client)

    def load(self) -> list[list[float]]:
        """Loads the town, which removes what a dead client has left; returns its spawn points."""
        # First, so that the new world never runs by itself.
        _set_synchronous(_await_frames(self._client.get_world()), synchronous=True)
        self._world = _await_frames(self._client.load_world(_TOWN, reset_settings=False))
        self._roads = self._world.get_map()
        self._points = self._roads.get_spawn_points()
        self._traffic = self._client.get_trafficmanager(_free_port())
        self._traffic.set_synchronous_mode(True)
        self._traffic.set_hybrid_physics_mode(False)
        self._traffic.set_global_distance_to_leading_vehicle(_FOLLOWING_GAP)
        self._world.tick()
        return [[p.location.x, p.location.y, p.location.z, p.rotation.yaw] for p in self._points]

    def route(self, start: int, target: int) -> _Route:
        """Plans the route between two spawn points, as `plan_route` describes."""
        return plan_route(self._roads, self._points[start].location, self._points[target].location)

    def begin(
        self, weather: str, seed: int, ego: _Pose, npcs: list[_Pose | None], moving: bool
    ) -> tuple[int, int] | None:
        """Sets the weather and the lights, and spawns the ego and the other cars (NPCs).

        Returns:
            The ego's id and the number of NPCs, or None if the ego is refused.
        """
        self._world.set_weather(getattr(carla.WeatherParameters, weather))
        # Seeding resets the lights, so it comes first.
        self._traffic.set_random_device_seed(seed)
        self._world.freeze_all_traffic_lights(True)
        for light in self._world.get_actors().filter("traffic.traffic_light*"):
            light.set_state(carla.TrafficLightState.Green)
        self._actors = actors = _EpisodeActors(self._client, self._world, self._roads)
        if (actor := actors.spawn_ego(ego)) is None:
            return None
        port = self._traffic.get_port() if moving else None
        spawned = actors.spawn_npcs(npcs, seed, port)
        self._world.tick()
        return actor, spawned

    def settle(self, ticks: int) -> dict[str, Any]:
        """Advances the world by `ticks` with no control, and returns the report on the actors."""
        assert self._actors
        for _ in range(ticks):
            self._frame = self._world.tick()
        return self._actors.report()

    def step(self, control: list[float]) -> dict[str, Any]:
        """Applies the ego's steering, throttle and brake for a tick, and reports on the actors."""
        assert self._actors
        self._actors.drive(*control)
        expected, self._frame = self._frame + 1, self._world.tick()
        if self._frame != expected:
            raise RuntimeError("the world moved by itself; is another client on this server?")
        return self._actors.report()

    def late_collision(self) -> int | None:
        """Waits for late collision events, and returns the frame of the first collision."""
        assert self._actors
        return self._actors.late_collision()

    def remove_sensor(self) -> None:
        """Removes the ego's collision sensor, if an episode is running."""
        if self._actors:
            self._actors.remove_sensor()

    def clear(self) -> None:
        """Removes all the actors of the episode."""
        actors, self._actors = self._actors, None
        if actors:
            actors.remove_all()

    def list_actors(self) -> list[str]:
        """Returns the types of the vehicles and sensors in the world."""
        self._world.tick()
        kinds = [actor.type_id for actor in self._world.get_actors()]
        return [kind for kind in kinds if kind.startswith(("vehicle.", "sensor."))]

    def leave(self) -> None:
        """Removes the actors, and lets the server run freely again.

        A server that stays synchronous looks frozen to its next user.
        """
        if self._traffic is not None:
            self.greet()
            self.clear()
            self._traffic.set_synchronous_mode(False)
            _set_synchronous(self._world, synchronous=False)
            self._traffic.shut_down()


class _EpisodeActors:
    """The actors of one episode, from their spawning to their removal."""

    def __init__(self, client: carla.Client, world: carla.World, roads: carla.Map) -> None:
        self._client = client
        self._world = world
        self._roads = roads
        self._library = world.get_blueprint_library()
        self._sensor: Any = None
        self._ego: Any = None
        self._attached: set[int] = set()
        self._npcs: list[int] = []
        # Collision frames. Events come on another thread, at times after their tick returns.
        self._collisions: list[int] = []

    def spawn_ego(self, pose: _Pose) -> int | None:
        """Spawns the ego with its collision sensor, and returns its id, or None if refused."""
        model = self._library.find(_EGO_MODEL)
        model.set_attribute("role_name", "hero")
        for lift in _LIFTS:
            self._ego = self._world.try_spawn_actor(model, _spawn_transform(pose, lift))
            if self._ego is not None:
                self._extent = self._ego.bounding_box.extent
                self._sensor = self._world.spawn_actor(
                    self._library.find("sensor.other.collision"),
                    carla.Transform(),
                    attach_to=self._ego,
                )
                self._sensor.listen(lambda event: self._collisions.append(event.frame))
                # It subscribes in the background, and an event from before is never sent again.
                time.sleep(_SUBSCRIBING_SECONDS)
                return int(self._ego.id)
            self._world.tick()
        return None

    def spawn_npcs(self, poses: list[_Pose | None], seed: int, traffic_port: int | None) -> int:
        """Spawns other cars of random models at the poses, and returns how many appeared.

        The cars stay parked if there is no Traffic Manager's port.
        """
        vehicles = self._library.filter("vehicle.*")
        models = [m for m in vehicles if m.get_attribute("number_of_wheels").as_int() == 4]
        # One is drawn for every place, so that leaving out an NPC changes no other.
        chosen = random.Random(seed).choices(sorted(models, key=lambda m: m.id), k=len(poses))
        batch = []
        for model, pose in zip(chosen, poses, strict=True):
            if pose is not None:
                model.set_attribute("role_name", "autopilot")
                spawn = command.SpawnActor(model, _spawn_transform(pose, _LIFTS[0]))
                if traffic_port is not None:
                    spawn.then(command.SetAutopilot(command.FutureActor, True, traffic_port))
                batch.append(spawn)
        self._npcs = [reply.actor_id for reply in self._apply_batch(batch) if not reply.error]
        return len(self._npcs)

    def drive(self, steer: float, throttle: float, brake: float) -> None:
        """Sets the ego's control for the next tick."""
        control = carla.VehicleControl(steer=steer, throttle=throttle, brake=brake)
        # Unlike apply_control, a batch is sure to arrive before the tick, and reports failure.
        for response in self._apply_batch([command.ApplyVehicleControl(self._ego.id, control)]):
            if response.error:
                raise RuntimeError(f"the ego took no control ({response.error})")

    def report(self) -> dict[str, Any]:
        """Returns the frame, all cars' motion, and the ego's lane invasion and first collision."""
        snapshot = self._world.get_snapshot()
        ego = snapshot.find(self._ego.id)
        # Without the sensor, a collision would go unnoticed.
        if ego is None or not snapshot.has_actor(self._sensor.id):
            raise RuntimeError("the ego or its sensor has gone; is another client on this server?")
        pose = ego.get_transform()
        forward = pose.get_forward_vector()
        motion = (pose.location, forward, ego.get_velocity(), ego.get_acceleration())
        npcs = []
        # The Traffic Manager may have removed some.
        for npc in (actor for id_ in self._npcs if (actor := snapshot.find(id_)) is not None):
            position, velocity = npc.get_transform().location, npc.get_velocity()
            npcs.append([position.x, position.y, velocity.x, velocity.y])
        return {
            "frame": snapshot.frame,
            "ego": [value for vector in motion for value in (vector.x, vector.y, vector.z)],
            "npcs": npcs,
            "corners_astray": count_corners_astray(self._roads, pose, self._extent),
            "collision_frame": min(self._collisions, default=None),
        }

    def late_collision(self) -> int | None:
        """Waits for late collision events, and returns the frame of the first collision, if any."""
        self._world.tick()
        time.sleep(_LATE_EVENT_SECONDS)
        return min(self._collisions, default=None)

    def remove_sensor(self) -> None:
        """Stops and destroys the ego's collision sensor.

        This comes before an agent's own clean-up, which would destroy the sensor while it listens.
        """
        if self._sensor is not None:
            sensor, self._sensor = self._sensor, None
            self._note_attached()
            self._attached.discard(sensor.id)
            sensor.stop()
            self._apply_batch([command.DestroyActor(sensor.id)])
            self._world.tick()

    def remove_all(self) -> None:
        """Destroys the ego, the sensors on it and the other cars."""
        self.remove_sensor()
        if self._ego is not None:
            self._note_attached()
            # An agent or the Traffic Manager may have removed some already, which is no failure.
            actor_ids = [*self._attached, self._ego.id, *self._npcs]
            self._apply_batch([command.DestroyActor(id_) for id_ in actor_ids])
            self._world.tick()

    def _note_attached(self) -> None:
        """Records the ids of all sensors on the ego, including those that a dead agent has left."""
        for sensor in self._world.get_actors().filter("sensor.*"):
            if sensor.parent is not None and sensor.parent.id == self._ego.id:
                self._attached.add(sensor.id)

    def _apply_batch(self, batch: list[Any]) -> list[Any]:
        """Runs a batch of commands on the server, and returns their responses."""
        return list(self._client.apply_batch_sync(batch)) if batch else []


def plan_route(roads: carla.Map, start: carla.Location, target: carla.Location) -> _Route:
    """Returns the shortest route without a change of lane, or an empty list if there is none.

    A row holds x, y, z, pitch, yaw, roll and the route command.
    """
    end = roads.get_waypoint(target)
    goal = end.transform
    waiting, seen = deque([[roads.get_waypoint(start)]]), set()
    while waiting:
        way = waiting.popleft()
        here = way[-1].transform
        aligned = abs(_yaw_change(here, goal)) < 45
        if len(way) > 1 and aligned and here.location.distance(goal.location) <= _WAYPOINT_SPACING:
            # It must not end in a junction, where a place has several lanes.
            return _route_rows([*way, end] if way[-1].is_junction else way)
        for step in way[-1].next(_WAYPOINT_SPACING):
            if (place := (step.road_id, step.section_id, step.lane_id, int(step.s))) not in seen:
                seen.add(place)
                waiting.append([*way, step])
    return []


def count_corners_astray(roads: carla.Map, pose: carla.Transform, extent: carla.Vector3D) -> int:
    """Counts a vehicle's corners beyond the lines of its lane. A junction has no lines."""
    lane = roads.get_waypoint(pose.location)
    if lane.is_junction:
        return 0
    middle, right = lane.transform.location, lane.transform.get_right_vector()
    corners = [
        pose.transform(carla.Location(x * extent.x, y * extent.y, 0))
        for x, y in itertools.product((-1, 1), repeat=2)
    ]
    offsets = [(c.x - middle.x) * right.x + (c.y - middle.y) * right.y for c in corners]
    return sum(abs(offset) > lane.lane_width / 2 for offset in offsets)


def _route_rows(way: list[carla.Waypoint]) -> _Route:
    """Returns each waypoint's pose and its route command: follow the lane, or a junction's turn."""
    rows = []
    for in_junction, group in itertools.groupby(way, lambda waypoint: waypoint.is_junction):
        poses = [waypoint.transform for waypoint in group]
        turn = _yaw_change(poses[0], poses[-1])
        # CARLA's axes are left-handed, so yaw grows to the right.
        if not in_junction:
            route_command = FOLLOW_LANE
        elif abs(turn) < _TURN_DEGREES:
            route_command = STRAIGHT
        else:
            route_command = RIGHT if turn > 0 else LEFT
        for pose in poses:
            at, facing = pose.location, pose.rotation
            rows.append([at.x, at.y, at.z, facing.pitch, facing.yaw, facing.roll, route_command])
    return rows


def _yaw_change(first: carla.Transform, second: carla.Transform) -> float:
    """Returns the turn from one heading to another, from -180 to 180 degrees."""
    return math.remainder(second.rotation.yaw - first.rotation.yaw, 360)


def _await_frames(world: carla.World) -> carla.World:
    """Returns a newly fetched world once this client receives its frames.

    The client subscribes in the background, and a frame that it misses is never sent again. A tick
    of a synchronous world would then wait for ever, so this ticks until a frame arrives.
    """
    if not world.get_settings().synchronous_mode:
        return world
    for _ in range(_FIRST_FRAME_TRIES):
        with suppress(RuntimeError):
            world.tick(_FIRST_FRAME_SECONDS)
            return world
    raise RuntimeError("no frame arrives; can the server's streaming port be reached?")


def _set_synchronous(world: carla.World, synchronous: bool) -> None:
    """Makes the world advance only on ticks of a fixed length, or else run freely."""
    settings = world.get_settings()
    settings.synchronous_mode = synchronous
    settings.fixed_delta_seconds = _TICK_SECONDS if synchronous else None
    # The substeps must cover a tick, whatever the last user has set.
    settings.substepping, settings.max_substep_delta_time, settings.max_substeps = True, 0.01, 10
    world.apply_settings(settings)


def _free_port() -> int:
    """Returns a free TCP port for the Traffic Manager.

    A fixed port could be another server's Traffic Manager, or be registered to a dead one.
    """
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])


def _spawn_transform(pose: _Pose, lift: float) -> carla.Transform:
    """Returns the CARLA transform of a pose, raised by `lift` metres."""
    x, y, z, yaw = pose
    return carla.Transform(carla.Location(x, y, z + lift), carla.Rotation(yaw=yaw))


def main() -> None:
    """Serves one CARLA server's client to the parent process."""
    client = _WorldClient()
    connection.answer_calls(client, client.leave)

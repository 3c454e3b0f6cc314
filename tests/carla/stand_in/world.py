"""The calls that a CARLA server answers, and the faults that a test can ask for."""

import importlib.metadata
import itertools
import os
import signal
import struct
import time
from collections import Counter

import msgpack

from tests.carla.stand_in import town
from tests.carla.stand_in.actors import BLUEPRINTS, BOX, COLLISION, WORLD_STATE, Actor, token

VOID = object()
WORLD_STREAM = 1_000_000
_SETTLING_TICKS = 5
_SPAWN, _DESTROY, _CONTROL = 0, 1, 2
# For the client to read an event on its other thread, also on a crowded machine.
_DELIVERY_SECONDS = 0.5


class RefusedError(Exception):
    pass


class HangError(Exception):
    pass


class World:
    """Each public method is a call, but for `advance` and `greet_subscriber`. Three serve tests."""

    def __init__(self, streams):
        self._streams = streams
        self._ids = itertools.count(1)
        self._settings = [False, False, [False], True, 0.01, 10, 0.0, True, 3000.0, 2000.0, True]
        self._episode, self._frame = 0, 0
        self._late = []
        self._frame_since_join, self._lost_frames = None, 0
        self.caller = None
        self.inject({})
        self.load_new_episode("Town10HD")

    def inject(self, faults):
        """Forgets what has been noted.

        A fault at a step is [step, in how many episodes], after the first `spare_episodes`.
        """
        self._faults = faults
        self._counts, self._tickers, self._spawned = Counter(), set(), []
        return VOID

    def litter(self):
        """Parks another user's car off the road."""
        car = Actor(next(self._ids), [2, "vehicle.test.van", []], x=-200)
        self._actors[car.id] = car
        return VOID

    def report(self):
        return {
            **self._counts,
            "actors": [actor.kind for actor in self._actors.values() if actor is not self._light],
            "synchronous": self.synchronous,
            "tickers": len(self._tickers),
            "spawned": self._spawned,
            "green": self._frozen and self._green,
        }

    @property
    def synchronous(self):
        return self._settings[0]

    def advance(self):
        self._frame += 1
        for actor in self._actors.values():
            actor.move(0.05, self._faults.get("throttle_delay", 0))
        state = b"".join(actor.state() for actor in self._actors.values())
        header = struct.pack("<Qdf16x", self._episode, time.time(), 0.05)
        message = self._message(WORLD_STATE, header + state)
        if self._lost_frames:
            self._lost_frames -= 1
            return
        self._streams.send(WORLD_STREAM, message, self._faults.get("lag", 0))
        self._frame_since_join = message

    def greet_subscriber(self, stream, deliver):
        """Hands a client the frame that it missed while it subscribed.

        Ticks here are far quicker than a real server's, and can outrun a client on a busy machine.
        The fault `lost_frames` has a client miss its first frames for good.
        """
        if stream == WORLD_STREAM and self._frame_since_join:
            deliver(self._frame_since_join)

    def tick_cue(self):
        if ego := self._ego:
            self._tickers.add(self.caller)
        if self._is_due("die"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self._is_due("hang"):
            # Past its step, the fault spares the ticks of the client that takes over.
            ego.age += 1
            raise HangError
        late, self._late = self._late, []
        forced, delayed = self._is_due("collide"), self._is_due("collide_late")
        self.advance()
        events = self._collisions(ego, forced or delayed) if ego else []
        if delayed:
            events, self._late = [], events
        for stream, message in late + events:
            self._streams.await_subscriber(stream)
            self._streams.send(stream, message)
        if late or forced:
            time.sleep(_DELIVERY_SECONDS)
        return self._frame

    def version(self):
        return self._faults.get("version", importlib.metadata.version("carla"))

    def get_episode_info(self):
        self._counts["worlds"] += 1
        self._frame_since_join = None
        self._lost_frames = self._faults.get("lost_frames", 0)
        return [self._episode, [token(WORLD_STREAM, self._streams.port)]]

    def get_sensor_token(self, stream):
        return [token(stream, self._streams.port)]

    def get_episode_settings(self):
        return self._settings

    def set_episode_settings(self, settings):
        self._settings = settings
        self.advance()
        return self._frame

    def load_new_episode(self, name, *_):
        self._counts["loads"] += 1
        self._episode += 1
        self._map = name
        self._light = Actor(next(self._ids), [0, "traffic.traffic_light", []], x=-100)
        self._actors = {self._light.id: self._light}
        self._frozen = self._green = False
        return VOID

    def get_map_info(self):
        points = town.spawn_points()[: self._faults.get("spawn_points")]
        return [f"Carla/Maps/{self._map}", points[:: -1 if "renumbered" in self._faults else 1]]

    def get_map_data(self):
        return town.OPENDRIVE

    def get_actor_definitions(self):
        return BLUEPRINTS

    def spawn_actor(self, description, transform):
        (x, y, _), (_, yaw, _) = transform
        actor = Actor(next(self._ids), description, x, y, yaw)
        if actor.is_ego and self._faults.get("refuse_ego"):
            self._faults["refuse_ego"] -= 1
            raise RefusedError("Spawn failed because of collision at spawn position")
        if any(map(actor.touches, self._actors.values())):
            raise RefusedError("Spawn failed because of collision at spawn position")
        self._counts["egos"] += actor.is_ego
        self._counts["overlaps"] += actor.is_ego and self._ego is not None
        self._spawned.append(actor.kind)
        self._actors[actor.id] = actor
        return actor.record()

    def spawn_actor_with_parent(self, description, _transform, parent, *_):
        id_ = next(self._ids)
        self._spawned.append(description[1])
        self._actors[id_] = Actor(id_, description, parent=parent)
        self._actors[id_].token = token(id_, self._streams.port)
        return self._actors[id_].record()

    def get_actors_by_id(self, ids):
        return [self._actors[id_].record() for id_ in ids if id_ in self._actors]

    def get_actor_bounding_box(self, _id):
        return BOX

    def destroy_actor(self, id_):
        if self._actors.pop(id_, None) is None:
            raise RefusedError("unable to destroy actor: not found")
        return True

    def apply_batch(self, commands, _tick):
        results = []
        for ((kind, fields),) in commands:
            try:
                results.append([[1, self._obey(kind, fields)]])
            except RefusedError as error:
                results.append([[0, [str(error)]]])
        return results

    def set_weather_parameters(self, weather):
        self._counts["rain"] = weather[1]
        return VOID

    def get_weather_parameters(self):
        return [0.0] * 14

    def reset_all_traffic_lights(self):
        self._frozen = self._green = False
        return VOID

    def freeze_all_traffic_lights(self, frozen):
        self._frozen = frozen
        return VOID

    def set_traffic_light_state(self, _light, state):
        self._green = state == 2
        return VOID

    def get_vehicle_light_states(self):
        # Only the Traffic Manager's thread asks, where an error aborts the client's process.
        if self._is_due("abort"):
            raise RefusedError("out of order")
        return []

    def is_traffic_manager_running(self, _port):
        return False

    def add_traffic_manager_running(self, *_):
        return True

    destroy_traffic_manager = add_traffic_manager_running

    def get_required_files(self, *_):
        return []

    query_lights_state = get_required_files

    def set_actor_simulate_physics(self, *_):
        return VOID

    @property
    def _ego(self):
        return next((actor for actor in self._actors.values() if actor.is_ego), None)

    def _is_due(self, fault):
        """Whether the coming tick is the fault's step."""
        step, times = self._faults.get(fault, (0, 0))
        if self._counts["egos"] <= self._faults.get("spare_episodes", 0):
            return False
        if times and (ego := self._ego) and ego.age + 1 - _SETTLING_TICKS == step:
            self._faults[fault] = step, times - 1
            return True
        return False

    def _obey(self, kind, fields):
        if kind == _SPAWN:
            return self.spawn_actor(*fields[:2])[0]
        if (actor := self._actors.get(fields[0])) is None:
            raise RefusedError("actor not found")
        if kind == _DESTROY:
            self.destroy_actor(actor.id)
        elif kind == _CONTROL:
            actor.control = tuple(fields[1][:3])
        return actor.id

    def _collisions(self, ego, forced):
        hit = self._light if forced else next(filter(ego.touches, self._actors.values()), None)
        if hit is None or "deaf" in self._faults:
            return []
        message = self._message(COLLISION, msgpack.packb([ego.record(), hit.record(), [1.0] * 3]))
        return [(actor.id, message) for actor in self._actors.values() if actor.parent == ego.id]

    def _message(self, kind, payload):
        body = struct.pack("<QQd24x", kind, self._frame, 0.05 * self._frame) + payload
        return struct.pack("<I", len(body)) + body

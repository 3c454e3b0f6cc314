"""The actors of one episode, from their spawning to their removal."""

import random
import time
from typing import Any

import carla
from carla import command

from policyfuzz_services.simulation.environments.carla.client.roads import corners_astray

_EGO_MODEL = "vehicle.lincoln.mkz_2017"
# Above the pose, since a vehicle that touches the road is refused; the second is the retry.
_LIFTS = (0.2, 0.5)
_SUBSCRIBING_SECONDS = _LATE_EVENT_SECONDS = 0.02


class Actors:
    def __init__(self, client: carla.Client, world: carla.World, roads: carla.Map) -> None:
        self._client = client
        self._world = world
        self._roads = roads
        self._sensor: Any = None
        self._ego: Any = None
        self._attached: set[int] = set()
        self._npcs: list[int] = []
        # Their frames. Events come on another thread, at times after their tick has returned.
        self._collisions: list[int] = []

    def spawn_ego(self, pose: list[float], library: carla.BlueprintLibrary) -> int | None:
        model = library.find(_EGO_MODEL)
        model.set_attribute("role_name", "hero")
        for lift in _LIFTS:
            self._ego = self._world.try_spawn_actor(model, _transform(pose, lift))
            if self._ego is not None:
                self._extent = self._ego.bounding_box.extent
                self._sensor = self._world.spawn_actor(
                    library.find("sensor.other.collision"), carla.Transform(), attach_to=self._ego
                )
                self._sensor.listen(lambda event: self._collisions.append(event.frame))
                # It subscribes in the background, and an event from before is never sent again.
                time.sleep(_SUBSCRIBING_SECONDS)
                return int(self._ego.id)
            self._world.tick()
        return None

    def spawn_npcs(
        self,
        poses: list[list[float] | None],
        library: carla.BlueprintLibrary,
        seed: int,
        traffic_port: int | None,
    ) -> int:
        """Returns how many appeared. They stay parked if there is no Traffic Manager's port."""
        models = [m for m in library.filter("vehicle.*") if _wheels(m) == 4]
        # One is drawn for every place, so that leaving out an NPC changes no other.
        chosen = random.Random(seed).choices(sorted(models, key=lambda m: m.id), k=len(poses))
        batch = []
        for model, pose in zip(chosen, poses, strict=True):
            if pose is not None:
                model.set_attribute("role_name", "autopilot")
                spawn = command.SpawnActor(model, _transform(pose, _LIFTS[0]))
                if traffic_port is not None:
                    spawn.then(command.SetAutopilot(command.FutureActor, True, traffic_port))
                batch.append(spawn)
        self._npcs = [done.actor_id for done in self._apply(batch) if not done.error]
        return len(self._npcs)

    def drive(self, steer: float, throttle: float, brake: float) -> None:
        control = carla.VehicleControl(steer=steer, throttle=throttle, brake=brake)
        # Unlike apply_control, a batch is sure to arrive before the tick, and reports failure.
        for done in self._apply([command.ApplyVehicleControl(self._ego.id, control)]):
            if done.error:
                raise RuntimeError(f"the ego took no control ({done.error})")

    def look(self) -> dict[str, Any]:
        snapshot = self._world.get_snapshot()
        ego = snapshot.find(self._ego.id)
        # Without the sensor, a collision would go unnoticed.
        if ego is None or not snapshot.has_actor(self._sensor.id):
            raise RuntimeError("the ego or its sensor has gone; is another client on this server?")
        pose = ego.get_transform()
        motion = (
            pose.location,
            pose.get_forward_vector(),
            ego.get_velocity(),
            ego.get_acceleration(),
        )
        npcs = []
        # The Traffic Manager may have removed some.
        for npc in (found for id_ in self._npcs if (found := snapshot.find(id_)) is not None):
            at, velocity = npc.get_transform().location, npc.get_velocity()
            npcs.append([at.x, at.y, velocity.x, velocity.y])
        return {
            "frame": snapshot.frame,
            "ego": [value for vector in motion for value in (vector.x, vector.y, vector.z)],
            "npcs": npcs,
            "corners_astray": corners_astray(self._roads, pose, self._extent),
            "collision_frame": min(self._collisions, default=None),
        }

    def late_collision(self) -> int | None:
        """Waits for late events, and returns the frame of the first collision."""
        self._world.tick()
        time.sleep(_LATE_EVENT_SECONDS)
        return min(self._collisions, default=None)

    def remove_sensor(self) -> None:
        """Comes before an agent's own tidying, which would destroy it while it listens."""
        if self._sensor is not None:
            sensor, self._sensor = self._sensor, None
            self._note_attached()
            self._attached.discard(sensor.id)
            sensor.stop()
            self._apply([command.DestroyActor(sensor.id)])
            self._world.tick()

    def remove_all(self) -> None:
        self.remove_sensor()
        if self._ego is not None:
            self._note_attached()
            # An agent or the Traffic Manager may have removed some already, which is no failure.
            own = [*self._attached, self._ego.id, *self._npcs]
            self._apply([command.DestroyActor(id_) for id_ in own])
            self._world.tick()

    def _note_attached(self) -> None:
        """An agent that dies leaves its own sensors on the ego."""
        for sensor in self._world.get_actors().filter("sensor.*"):
            if sensor.parent is not None and sensor.parent.id == self._ego.id:
                self._attached.add(sensor.id)

    def _apply(self, batch: list[Any]) -> list[Any]:
        return list(self._client.apply_batch_sync(batch)) if batch else []


def _wheels(model: carla.ActorBlueprint) -> int:
    return int(model.get_attribute("number_of_wheels").as_int())


def _transform(pose: list[float], lift: float) -> carla.Transform:
    x, y, z, yaw = pose
    return carla.Transform(carla.Location(x, y, z + lift), carla.Rotation(yaw=yaw))

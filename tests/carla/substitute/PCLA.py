"""Takes the place of a PCLA checkout, with the habits that an adapter has to survive.

Its constructor ticks; its first action attaches a sensor; its clean-up destroys the vehicle and
every sensor; its state is global; Roach changes how CaRL samples; and a watchdog interrupts slow
loading. It notes what it does in journal.jsonl beside this file.
"""

import _thread
import json
import math
import os
import sys
import threading
from pathlib import Path
from xml.etree import ElementTree

import carla

_driving = []


def _note(event, **details):
    with Path(__file__).with_name("journal.jsonl").open("a") as journal:
        print(json.dumps({"event": event, "pid": os.getpid(), **details}), file=journal)


class PCLA:
    def __init__(self, agent, vehicle, route, client):
        if _driving:
            raise RuntimeError("two episodes share the global state")
        _driving.append(self)
        self.variant = agent.split("_")[1]
        self.world, self.vehicle, self.actions = client.get_world(), vehicle, 0
        self.setup_agent()
        (plan,) = ElementTree.parse(route).iter("route")
        self.route = [carla.Location(*(float(p.attrib[k]) for k in "xyz")) for p in plan]
        self.setup_sensors()
        _note(
            "begin",
            agent=agent,
            sampling=os.environ.get("SAMPLE_TYPE", "mean"),
            route=[plan.attrib["id"], plan.attrib["town"], len(self.route)],
            prefix=sys.prefix,
        )

    def setup_agent(self):
        print("Chatter on standard output.")
        if self.variant == "roach":
            os.environ["SAMPLE_TYPE"] = "roach"
        if self.variant == "unknown":
            raise ValueError("Unknown agent variant")
        if self.variant == "slow":
            threading.Timer(0, _thread.interrupt_main).start()
            while True:
                threading.Event().wait(0.01)

    def setup_sensors(self):
        self.world.tick()

    def get_action(self):
        self.actions += 1
        _note("act", frame=self.world.get_snapshot().frame)
        if self.actions == 1:
            model = self.world.get_blueprint_library().find("sensor.other.collision")
            self.sensor = self.world.spawn_actor(model, carla.Transform(), attach_to=self.vehicle)
            self.sensor.listen(lambda _: None)
            return carla.VehicleControl(brake=1.0)
        if self.variant == "aborting" and self.actions == 3:
            os.abort()
        if self.variant == "nan":
            return carla.VehicleControl(steer=math.nan)
        pose = self.vehicle.get_transform()
        while len(self.route) > 1 and pose.location.distance(self.route[0]) < 6:
            del self.route[0]
        to, right = self.route[0] - pose.location, pose.get_right_vector()
        # Roach overdoes it, out of the range of a control and off the road.
        steer = 3.0 if self.variant == "roach" else (to.x * right.x + to.y * right.y) / 8
        return carla.VehicleControl(steer=steer, throttle=0.8)

    def cleanup(self):
        sensors = list(self.world.get_actors().filter("*sensor*"))
        if self.actions:
            self.sensor.stop()
        self.vehicle.destroy()
        if self.variant == "untidy":
            raise RuntimeError("trying to operate on a destroyed actor")
        for sensor in sensors:
            sensor.destroy()
        _driving.clear()
        _note("end", sensors=len(sensors))

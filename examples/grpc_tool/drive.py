"""Another tool's view: with only the generated stubs, it steps cars by a policy of its own.

policyfuzz serve simulation
python examples/grpc_tool/drive.py 127.0.0.1:50052
"""

import queue
import sys

import grpc
import numpy as np

from policyfuzz_protos.v1 import common_pb2, episodes_pb2, simulation_pb2, simulation_pb2_grpc

ENV = {"name": "mountain-car"}
CARS = 100


def tensor(array):
    return common_pb2.Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())


def array(tensor):
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


with grpc.insecure_channel(sys.argv[1]) as channel:
    simulation = simulation_pb2_grpc.SimulationServiceStub(channel)
    inputs = simulation.Sample(simulation_pb2.SampleRequest(env=ENV, count=CARS), timeout=30).inputs
    rows = np.arange(CARS)
    cases = {"ids": tensor(rows), "inputs": inputs, "env_seeds": tensor(np.zeros_like(rows))}

    requests = queue.SimpleQueue()
    requests.put(simulation_pb2.PlayRequest(reset={"env": ENV, "cases": cases}))
    passes = 0
    for response in simulation.Play(iter(requests.get, None), timeout=120):
        outcomes = array(response.step.outcomes)
        passes += (outcomes == episodes_pb2.OUTCOME_PASS).sum()
        running = outcomes == episodes_pb2.OUTCOME_UNSPECIFIED
        rows, velocities = rows[running], array(response.step.states)[running, 1]
        # Pushing the way that the car already rolls builds up its swing.
        advance = {"rows": tensor(rows), "actions": tensor(np.where(velocities > 0, 2, 0))}
        requests.put(simulation_pb2.PlayRequest(advance=advance) if len(rows) else None)

print(f"{passes} of {CARS} cars reached the goal.")

"""The six services as separate processes on loopback."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import grpc

from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES


def free_addresses(count):
    with ExitStack() as opened:
        sockets = [
            opened.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]


class Stack:
    def __init__(self, folder, workers=2):
        self.folder = folder
        self.workers = workers
        self.addresses = dict(zip(DEFAULT_ADDRESSES, free_addresses(6), strict=True))
        self.server = self.addresses["campaign"]
        self.processes = {}

    def __enter__(self):
        try:
            for name in self.addresses:
                self.start(name)
            for name in self.addresses:
                self.wait_for(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def start(self, name):
        peers = [f"--{peer}={at}" for peer, at in self.addresses.items() if peer != "campaign"]
        own = [
            f"--listen={self.addresses[name]}",
            f"--store={self.folder}",
            f"--workers={self.workers}",
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "policyfuzz", "serve", name, *own, *peers], stderr=log
            )

    def wait_for(self, name):
        options = [("grpc.max_reconnect_backoff_ms", 200), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(self.addresses[name], options) as channel:
            grpc.channel_ready_future(channel).result(timeout=120)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

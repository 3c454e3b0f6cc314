"""Starts a stand-in server in a process of its own, and talks to it."""

import socket
import subprocess
import sys
from pathlib import Path

import msgpack


class StandIn:
    """Its port stays bound while it is dead, so nothing else can come to answer there."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.start()

    def start(self):
        descriptor = self._listener.fileno()
        self.process = subprocess.Popen(
            [sys.executable, "-m", __package__, str(descriptor)],
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            cwd=Path(__file__).parents[3],
        )
        self.report()

    def inject(self, **faults):
        self._call("inject", faults)

    def litter(self):
        self._call("litter")

    def report(self):
        return self._call("report")[0][1]

    def close(self):
        self.process.kill()
        self.process.communicate()
        self._listener.close()

    def _call(self, method, *arguments):
        with socket.create_connection(self._listener.getsockname(), timeout=300) as connection:
            connection.sendall(msgpack.packb([0, 0, method, [[False], *arguments]]))
            with connection.makefile("rb", buffering=0) as replies:
                return next(msgpack.Unpacker(replies))[3]

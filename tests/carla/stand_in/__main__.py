"""Serves calls on the listening socket whose descriptor is the argument, and streams beside it."""

import os
import socket
import struct
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress

import msgpack

from tests.carla.stand_in.world import VOID, HangError, RefusedError, World


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def accept_all(listener, serve):
    while True:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        in_background(serve, connection)


class Streams:
    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self._subscribers = defaultdict(list)
        self.on_subscribe = lambda stream, deliver: None
        in_background(accept_all, listener, self._subscribe)

    def send(self, stream, message, lag=0):
        """All subscribers but the first get it `lag` seconds later."""
        for index, connection in enumerate(list(self._subscribers[stream])):
            if index and lag:
                threading.Timer(lag, self._deliver, [connection, message]).start()
            else:
                self._deliver(connection, message)

    def await_subscriber(self, stream):
        """Ticks here are far quicker than a real server's, and can outrun a busy client."""
        deadline = time.monotonic() + 1
        while not self._subscribers[stream] and time.monotonic() < deadline:
            time.sleep(0.005)

    def _deliver(self, connection, message):
        with suppress(OSError):
            connection.sendall(message)

    def _subscribe(self, connection):
        with connection, suppress(OSError, struct.error):
            (stream,) = struct.unpack("<I", connection.recv(4, socket.MSG_WAITALL))
            self._subscribers[stream].append(connection)
            self.on_subscribe(stream, lambda message: self._deliver(connection, message))
            try:
                connection.recv(1)
            finally:
                self._subscribers[stream].remove(connection)


def answer(world, method, arguments):
    try:
        value = getattr(world, method)(*arguments)
    except (RefusedError, AttributeError) as error:
        return [[0, [str(error)]]]
    if method == "apply_batch":
        return value
    return [[False]] if value is VOID else [[1, value]]


def main():
    streams, lock = Streams(), threading.Lock()
    world = World(streams)

    def greet_subscriber(stream, deliver):
        with lock:
            world.greet_subscriber(stream, deliver)

    streams.on_subscribe = greet_subscriber

    def serve(connection):
        requests = msgpack.Unpacker()
        with connection, suppress(OSError):
            while data := connection.recv(1 << 16):
                requests.feed(data)
                # A call that wants no answer has no id.
                for _, *ids, method, (_, *arguments) in requests:
                    with lock, suppress(HangError):
                        world.caller = connection
                        result = answer(world, method, arguments)
                        for id_ in ids:
                            connection.sendall(msgpack.packb([1, id_, None, result]))

    def run_freely():
        while True:
            time.sleep(0.02)
            with lock:
                if not world.synchronous:
                    world.advance()

    in_background(run_freely)
    in_background(accept_all, socket.socket(fileno=int(sys.argv[1])), serve)
    # It ends with the test that holds the other end.
    sys.stdin.read()
    os._exit(0)


main()

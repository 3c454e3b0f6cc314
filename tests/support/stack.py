"""The six services as separate processes on loopback."""

import os
import subprocess
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from policyfuzz_services.runtime.rpc.probe import is_serving
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES
from tests.support.fork_server import ForkedProcess
from tests.support.ports import free_addresses
from tests.support.waiting import until


def total(page, metric, **labels):
    """Adds up the samples on a Prometheus page that have these labels."""
    families = text_string_to_metric_families(page)
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == metric and labels.items() <= s.labels.items())


class Stack:
    def __init__(self, folder, workers=2, doubled=(), environment=None, forked=True):
        """A service in `doubled` has a second replica, named like "fuzzer-2".

        Services that are `forked` start much sooner, but their workers are not their children, and
        they ignore variables that are read when a process starts.
        """
        self._start_process = ForkedProcess if forked else subprocess.Popen
        self.folder = folder
        self.workers = workers
        self.environment = environment or {}
        names = [*DEFAULT_ADDRESSES, *(f"{name}-2" for name in doubled)]
        free = iter(free_addresses(3 * len(names)))
        self.addresses, self.probes, self.exporters = (
            {name: next(free) for name in names} for _ in range(3)
        )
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

    def replicas(self, service):
        return [name for name in self.addresses if name.startswith(service)]

    def start(self, name, *options):
        peers = [
            f"--{peer}={','.join(self.addresses[replica] for replica in self.replicas(peer))}"
            for peer in DEFAULT_ADDRESSES
            if peer != "campaign"
        ]
        own = [
            name.removesuffix("-2"),
            f"--listen={self.addresses[name]}",
            f"--probes={self.probes[name]}",
            f"--prometheus={self.exporters[name]}",
            f"--store={self.folder}",
            f"--workers={self.workers}",
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = self._start_process(
                [sys.executable, "-m", "policyfuzz", "serve", *own, *peers, *options],
                stderr=log,
                env=os.environ | self.environment,
            )

    def wait_for(self, name):
        def is_up():
            assert self.processes[name].poll() is None, self.log(name)
            return is_serving(self.probes[name])

        until(is_up)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def restart(self, name, *options):
        """Starts a service anew, and waits until it serves."""
        if name in self.processes:
            self.kill(name)
        self.start(name, *options)
        self.wait_for(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def measured(self, name, metric, **labels):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.exporters[name]}/metrics") as page:
            return total(page.read().decode(), metric, **labels)

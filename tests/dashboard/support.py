"""A campaign for the dashboard's tests, a client without a browser, and the real command."""

import html
import io
import os
import re
import sys
from contextlib import contextmanager

from policyfuzz_services.dashboard.app import create_app
from policyfuzz_services.runtime.files import bundled_agents
from tests.support.fork_server import ForkedProcess
from tests.support.waiting import until

# Markup and quotes, which must stay text.
NAME = "<b>car & 'wind' #1"
# Near the flag, where 25 steps tell a crash from a pass.
CAR = """
env:
  name: mountain-car
  horizon: 25
  inputs: {position: {range: [0.25, 0.45]}, velocity: {range: [0.005, 0.025]}}
  disturbances:
    lag: {kind: action_delay, by: {range: [0, 12]}}
  requirements:
    slow: always(abs(observation[1]) < 0.018)
agent: mountain-car-dqn
validator: none
strategy: random
force: true
"""


class Visitor:
    """Uses a site's pages as a browser without scripts would."""

    def __init__(self, site):
        self.site, self.client = site, create_app(site).test_client()
        self._token = re.search(r'name="csrf_token" value="(.+?)"', self.get("/new").text)[1]

    def get(self, path, status=200):
        response = self.client.get(path)
        assert response.status_code == status, response.text
        return response

    def read(self, path, status=200):
        """Returns the words that a page shows."""
        return words_of(self.get(path, status).text)

    def post(self, path, **fields):
        return self.client.post(path, data={"csrf_token": self._token, **fields})

    def press(self, path, **fields):
        """Sends a form that must be accepted, and returns the address that it leads to."""
        response = self.post(path, **fields)
        assert response.status_code == 303, words_of(response.text)
        return response.location

    def finish_job(self, path, **fields):
        """Presses a button that starts a job, waits for the job, and returns where it leads."""
        address = self.press(path, **fields)
        newest = max(self.site.jobs.summaries(), key=lambda job: job.created)
        *_, last = self.site.jobs.watch(newest.id)
        assert last.status == "finished", last.error
        return address


def words_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def upload(text, name="car.yaml"):
    return io.BytesIO(text.encode()), name


def agent_bytes(agent):
    return bundled_agents()[agent].read_bytes()


@contextmanager
def dashboard_process(folder, *options, **variables):
    """Runs the command in `folder` and yields its address. It must end with the status 0."""
    command = [sys.executable, "-m", "policyfuzz", "dashboard", "--listen=127.0.0.1:0", *options]
    log = folder / ".dashboard.log"
    with log.open("wb") as printed:
        process = ForkedProcess(command, cwd=folder, stderr=printed, env=os.environ | variables)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"(https?://\S+)/;", log.read_text())

    try:
        yield until(address)[1]
    finally:
        process.terminate()
        assert process.wait() == 0, log.read_text()
    assert "Traceback" not in log.read_text(), log.read_text()

"""The dashboard as a process of its own."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

from tests.support.waiting import until


@contextmanager
def dashboard(folder, *options, **variables):
    """Yields its address. It runs in `folder`, and must end with the status 0."""
    command = [sys.executable, "-m", "policyfuzz", "dashboard", "--listen=127.0.0.1:0", *options]
    log = folder / ".dashboard.log"
    with log.open("wb") as printed:
        process = subprocess.Popen(command, cwd=folder, stderr=printed, env=os.environ | variables)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"(https?://\S+)/;", log.read_text())

    try:
        yield until(address)[1]
    finally:
        process.terminate()
        assert process.wait() == 0, log.read_text()
    assert "Traceback" not in log.read_text(), log.read_text()

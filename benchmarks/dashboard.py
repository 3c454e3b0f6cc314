"""How long the dashboard's pages of a campaign of two million tests take, and in what memory."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

import policyfuzz
from benchmarks.measuring import WORKERS, Sheet

_SIZES = {"small": 100_000, "large": 2_000_000}
_PAGES = {
    "the list": "",
    "the campaign": "campaign/{}",
    "its discovery curve": "plot/discovery/{}",
    "its least margin": "plot/margin/{}",
    "its map": "plot/map/{}",
    "all tests, the last first": "campaign/{}?show=all&order=down",
    "all tests, by a coordinate": "campaign/{}?show=all&sort=input_position",
    "crashes in a range, by return": "campaign/{}?column=input_position&high=-0.5&sort=return",
    "one test": "test/99999/{}",
    "side by side": "compare?a={0}&b={0}",
}
_COMMAND = [sys.executable, "-m", "policyfuzz", "dashboard", "--listen=127.0.0.1:0"]


def measure(sheet: Sheet) -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_campaigns(folder)
        measure_pages(sheet, folder)


def make_campaigns(folder: str) -> None:
    """Runs a small and a large MountainCar campaign in a folder.

    The small network is quick, and within this horizon a large share of its tests crash.
    """
    options = {"agent": "mountain-car-ppo", "validator": "none", "horizon": 120, "workers": WORKERS}
    for name, tests in _SIZES.items():
        policyfuzz.run(
            env="mountain-car", strategy="random", tests=tests, out=Path(folder, name), **options
        )
    # Libraries and fonts load with the first page of any campaign.
    shutil.copytree(Path(folder, "small"), Path(folder, "first"))


def measure_pages(sheet: Sheet, folder: str) -> None:
    """Starts a dashboard on the folder, and prints each page's time and the memory.

    Each page is asked for once, so nothing of it has been kept.
    """
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with psutil.Popen([*_COMMAND, folder], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.findall(r"http://\S+/", process.stderr.readline())[0]
            seconds, megabytes = {}, {}
            for name in ("first", *_SIZES):
                for label, path in _PAGES.items():
                    start = time.perf_counter()
                    direct.open(address + path.format(name)).read()
                    seconds[name, label] = time.perf_counter() - start
                    megabytes[name] = max(megabytes.get(name, 0), process.memory_info().rss / 1e6)
        finally:
            process.terminate()
    for label in _PAGES:
        sheet.below(label, seconds["large", label], "s", 1.2)
    slowest = {name: max(seconds[name, label] for label in _PAGES) for name in _SIZES}
    sheet.figure(
        "the slowest, against that of 100,000 tests", slowest["large"] / slowest["small"], "times"
    )
    sheet.figure("memory", megabytes["large"], "MB")
    sheet.below(
        "  against that with 100,000 tests", megabytes["large"] / megabytes["small"], "times", 1.5
    )

"""Prints the manual's table of six public robots under the suite `hardware`, as Markdown.

Run `python -m benchmarks.suite_table` with POLICYFUZZ_TEST_DATA set. Each robot gets the stages of
a sign-off that the table shows: random cases, the screening, and the measurement of its joints.
"""

import functools
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

import policyfuzz
from benchmarks.measuring import WORKERS
from benchmarks.real_problems import example
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.jobs.context import JobContext, wait_for_campaign
from policyfuzz_services.jobs.envelope.job import with_plain_words
from policyfuzz_services.jobs.envelope.models import Screening
from policyfuzz_services.jobs.envelope.screening import Capacity, screen
from policyfuzz_services.jobs.envelope.screening_report import format_effect
from policyfuzz_services.jobs.envelope.sweep import Sweep
from policyfuzz_services.jobs.joints.job import measure_joints
from policyfuzz_services.jobs.joints.models import Joints
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.scores import Scorer, check_names
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.reporting.endings import read_ending_counts
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.wiring.embedded import embedded_backends

# Each robot's title, and the episodes that take about 160 CPU seconds.
_ROBOTS = {
    "unitree_g1": ("Unitree G1", 1_800),
    "booster_t1": ("Booster T1", 2_400),
    "playground_go1": ("Unitree Go1", 3_600),
    "g1_spinkick": ("G1's spin kick", 2_400),
    "deeprobotics_m20": ("DEEP Robotics M20", 1_000),
    "leap_hand": ("LEAP hand", 400),
}
_RATE_SHARE, _SCREENING_SHARE, _JOINTS_SHARE = 0.25, 0.8, 0.06
_COLUMNS = ("Robot", "Fails (95% interval)", "Episodes", "Mostly by", "What matters most")
_MOST_NAMED = 3


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_ROBOTS)))
@click.option("--scale", default=1.0, help="A factor on every robot's episodes.")
@click.option("--workers", default=WORKERS)
def main(names: tuple[str, ...], scale: float, workers: int) -> None:
    if not os.environ.get("POLICYFUZZ_TEST_DATA"):
        sys.exit("Set POLICYFUZZ_TEST_DATA to the folder of the third-party robots.")
    columns = [*_COLUMNS, "Hottest joint", "First to shake"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for name in names or _ROBOTS:
        title, episodes = _ROBOTS[name]
        print(f"| {' | '.join([title, *_cells(name, scale * episodes, workers)])} |", flush=True)


def suite_setup(name: str, folder: Path, **options: Any) -> Setup:
    """Returns a robot's example with the suite alone. The spin kick's is what `init` writes."""
    file, files = example(name)
    if not file.exists():
        file = folder / file.name
        policyfuzz.init(files["agent"], scene=files["scene"], out=file)
    return Setup.of(file, files | {"suite": "hardware", "disturbances": {}} | options, True)


def _cells(name: str, episodes: float, workers: int) -> list[str]:
    """Measures one robot in about so many episodes, and returns the cells of its row."""
    with scratch_folder() as root, ExitStack() as opened:
        setup = suite_setup(name, root, strategy="random", tests=int(_RATE_SHARE * episodes))
        backends = opened.enter_context(embedded_backends(root, setup.code, workers))
        context = JobContext("signoff", lambda: backends, setup.code, lambda _: None, opened)
        campaigns = context.campaigns(root, has_gate=True)
        campaigns.submit(setup.spec(campaigns.upload, campaigns.describe), name)
        summary = wait_for_campaign(campaigns, name, "random cases", context, "table")
        directory = CampaignDirectory(root / name)
        screening = _screen(directory, context, int(_SCREENING_SHARE * episodes))
        joints = measure_joints(directory, context, int(_JOINTS_SHARE * episodes))
        counts = read_ending_counts(directory) | summary.broken
    failures = Share(count=summary.crashes, of=summary.tests)
    commonest = sorted(filter(counts.get, counts), key=counts.__getitem__, reverse=True)
    causes = [format_effect(effect) for effect in screening.effects if effect.matters]
    return [
        f"{failures.rate:.0%} ({failures.interval[0]:.0%} to {failures.interval[1]:.0%})",
        f"{failures.of:,}",
        ", ".join(f"`{check}` {counts[check] / failures.of:.0%}" for check in commonest[:2]),
        "; ".join(causes[:_MOST_NAMED]) or f"Nothing stood out in {screening.tests:,} episodes",
        *_joint_cells(joints),
    ]


def _screen(directory: CampaignDirectory, context: JobContext, tests: int) -> Screening:
    """Screens a campaign's coordinates. No side is set aside, since none will be swept."""
    evaluator, manifest = context.campaign_evaluator(directory, cached=False), directory.manifest
    rng = stream_rng(manifest.spec.seed, RandomStream.ENVELOPE)
    draw = functools.partial(evaluator.draw_cases, rng=rng)
    sweep = Sweep(evaluator.info.input_space, draw, Scorer(evaluator).score, rng)
    capacity = Capacity(len(sweep.rays), len(sweep.rays))
    return with_plain_words(screen(sweep, tests, capacity, check_names(evaluator.info)), manifest)


def _joint_cells(joints: Joints) -> list[str]:
    """Returns the cells of the hottest joint and of the first to shake."""
    hottest, shaking = joints.hottest, joints.shakes_first
    load = f", {hottest.share:.0%} of its limit" if hottest and hottest.share else ""
    return [
        f"`{hottest.joint}`: {hottest.rms_torque:.3g} N m RMS{load}" if hottest else "Unknown",
        f"`{shaking.joint}` at {shaking.hertz:.0f} Hz" if shaking else "None was seen",
    ]


if __name__ == "__main__":
    main()

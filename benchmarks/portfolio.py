"""`portfolio` beside the published methods, under equal budgets in tests.

The studies are kept in campaigns/reproduce, where two are also those of `make reproduce`. A second
run continues them.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.measuring import Sheet, walker_options
from policyfuzz_services.metrics.store.directory import COUNTS, CampaignDirectory
from policyfuzz_services.simulation.environments.walker.course import CELL, make_course

PUBLISHED = ("random", "mdpfuzz", "mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz", "qdfuzz")
_CELLS = 1_000
_ROOT = Path(__file__).parents[1]
_LIKE_THE_STUDIES = [f"--strategies={','.join(PUBLISHED)},portfolio", "--repeats=6", "--seed=200"]


def measure(sheet: Sheet) -> None:
    varied = [*walker_options(), *_LIKE_THE_STUDIES, "--env-seed=vary", "--tests=4000"]
    _compare(sheet, "bipedal-walker-vary", varied, 1.5)
    for name in ("bipedal-walker", "mountain-car"):
        _compare(sheet, f"{name}-tests", [f"{_ROOT}/studies/{name}.yaml"], 1)
    lander = f"{_ROOT}/examples/lunar_lander/campaign.yaml"
    _compare(sheet, "lunar-lander", [lander, *_LIKE_THE_STUDIES], 1)


def crashing_cells(campaign: CampaignDirectory) -> int:
    """Of a grid of about 1,000 cells; on the walker, the obstacle sequences up to the fall."""
    crashes = pa.concat_tables(campaign.tables(where=COUNTS))
    inputs = np.array(crashes["input"].to_pylist())
    if not len(inputs):
        return 0
    if campaign.manifest.spec.env.name == "bipedal-walker":
        seeds, places = (crashes[name].to_pylist() for name in ("env_seed", "extra_furthest"))
        return len(set(map(_obstacles_met, inputs.astype(int).tolist(), seeds, places)))
    space = campaign.manifest.environment.input_space
    bins = round(_CELLS ** (1 / space.mutable.sum()))
    cells = np.floor(bins * (inputs - space.low) / space.scale).clip(max=bins - 1)
    return len(np.unique(cells, axis=0))


def _obstacles_met(obstacles: list[int], env_seed: int, furthest: float) -> tuple[int, ...]:
    edges = np.array(make_course(obstacles, env_seed).blocks)[:, :2, 0]
    # The blocks of one obstacle are at most 3 cells apart, and two obstacles at least 5.
    starts = edges[np.append(True, edges[1:, 0] - edges[:-1, 1] > 4 * CELL), 0]
    # The hull reaches about 1 beyond its centre.
    return tuple(obstacles[: (starts <= furthest + 1).sum()])


def _compare(sheet: Sheet, name: str, options: list[str], least_ratio: float) -> None:
    command = [sys.executable, "-m", "policyfuzz", "study", *options, "--json"]
    command.append(f"--out=campaigns/reproduce/{name}")
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    rows = defaultdict(list)
    for campaign in report["campaigns"]:
        metrics = campaign["metrics"]
        cells = crashing_cells(CampaignDirectory(Path(campaign["directory"])))
        rows[campaign["strategy"]].append(
            [metrics["distinct_crashes"], metrics["behaviour_coverage"] or 0, cells]
        )
    means = {strategy: np.mean(own, axis=0) for strategy, own in rows.items()}
    labels = {"distinct crashes": least_ratio, "kinds of ending": 1, "crashing cells": 1}
    for column, (label, least) in enumerate(labels.items()):
        for strategy, own in means.items():
            sheet.figure(f"{name}, {label}, {strategy}", own[column], "")
        best = max(means[strategy][column] for strategy in PUBLISHED)
        sheet.at_least("  portfolio over the best", means["portfolio"][column] / best, "x", least)

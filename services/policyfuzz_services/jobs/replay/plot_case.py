"""Runs one case again with its signals, and plots them."""

from pathlib import Path

from policyfuzz_services.domain.records import Cases, Needs
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.rollout.observation_names import state_labels
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import atomic_path


def plot_case(manifest: Manifest, case: Cases, runner: Runner) -> bytes:
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.jobs.replay.plots import episode_plot

    spec, info = manifest.spec, manifest.environment
    results = runner.run(spec.env, spec.agent, case, needs=Needs(trajectories="all", signals=True))
    info.refuse_errors(case, results)
    labels = state_labels(spec.env.seen_by(spec.agent), info)
    return episode_plot(info, results, labels, info.show_case(case, 0))


def write_plot(manifest: Manifest, case: Cases, runner: Runner, file: Path) -> None:
    picture = plot_case(manifest, case, runner)
    with atomic_path(file) as partial:
        partial.write_bytes(picture)

"""Commands that explain crashes and check for their return: triage and regress."""

from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import BROKEN, GATE_FAILED, Output, command
from policyfuzz.cli.summaries import quoted
from policyfuzz_services.domain.errors import SetupError

_SHOWN = 10
_seed = click.option("--seed", metavar="S", help="Seeds the fresh cases.  [default: 0]")


def _values(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> Any:
    for pair in (pair for pair in pairs if "=" not in pair):
        raise click.BadParameter(f"{pair!r} should be NAME=VALUE, such as wind=0.")
    return dict(pair.split("=", 1) for pair in pairs) or None


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option(
    "--cases", metavar="N", help="Fresh cases for each rule.  [default: by the environment's speed]"
)
@click.option("--reruns", metavar="N", help="Reruns of a crash with action noise.  [default: 4]")
@click.option(
    "--noise",
    metavar="X",
    help="A share of a real action's range, or the chance of a random discrete action.  "
    "[default: 0.001, or 0.01]",
)
@click.option(
    "--nominal",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_values,
    help="The value toward which one coordinate is shrunk.  [default: the middle of its range]",
)
@_seed
@click.option("--replay", "mode", metavar="MODE", type=int, help="Only run a mode's example again.")
@click.option("--video", metavar="FILE", type=options.PATH, help="With --replay: a .gif or .mp4.")
@options.workers
@options.site
@options.trust_code
def triage(
    directory: Path, mode: int | None, video: Path | None, trust_code: bool, **given: Any
) -> Output:
    """Group a campaign's crashes into failure modes, each with a rule and an example."""
    from policyfuzz_services.jobs.triage import job
    from policyfuzz_services.reporting import triage_text

    if mode is not None:
        for name in (name for name, value in given.items() if value and name != "workers"):
            raise SetupError(f"--replay runs a stored example, so it does not go with --{name}.")
        return _replay(directory, mode, video, trust_code)
    if video:
        raise SetupError("--video films the example of one mode; name that with --replay.")
    found = job.triage(directory, trust_code=trust_code, **given)
    lines = triage_text.summary(found)
    for own in found.modes:
        facts = triage_text.facts(own, found) | {
            "Picture": quoted(directory / "triage" / own.picture)
        }
        lines += [
            "",
            triage_text.heading(own),
            *(f"  {key:<11} {fact}" for key, fact in facts.items()),
        ]
    if found.modes:
        lines += ["", *triage_text.closing(found), f"Next: policyfuzz report {quoted(directory)}"]
    else:
        lines += found.remark_lines()
    return Output(found.model_dump(mode="json"), "\n".join(lines), BROKEN if found.errors else 0)


def _replay(directory: Path, mode: int, video: Path | None, trust_code: bool) -> Output:
    from policyfuzz_services.jobs.triage.job import replay_mode

    done = replay_mode(directory, mode, video=video, trust_code=trust_code)
    verdict = f" ({done.verdict})" if done.verdict else ""
    likeness = "identical to" if done.identical else "different from"
    lines = [
        f"Mode {mode}: {done.case}",
        f"{done.outcome.capitalize()}{verdict} at step {done.steps:,}, {likeness} the triage's.",
        *[f"Wrote {video}."] * bool(video),
        *done.remark_lines(),
    ]
    status = GATE_FAILED if done.repeatable and not done.identical else 0
    return Output(done.model_dump(), "\n".join(lines), status)


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option("--agent", metavar="SOURCE", required=True, help="The new agent, as for run.")
@click.option("--statistics", metavar="FILE", help="The new agent's vecnormalize.pkl.")
@click.option("--junit", metavar="FILE.xml", type=options.PATH, help="Write JUnit XML.")
@click.option("--strict", is_flag=True, help="Also exit with 1 if any stored case crashes.")
@click.option(
    "--cases", metavar="N", help="Fresh cases for the gate.  [default: by the environment's speed]"
)
@click.option("--crashes", metavar="N", help="Stored crashes to run.  [default: all]")
@click.option("--passes", metavar="N", help="Stored passes to run.  [default: up to 1000]")
@click.option("--alpha", metavar="P", help="The gate's rate of false alarms.  [default: 0.05]")
@click.option(
    "--env-seed",
    metavar="S|vary",
    help="For the fresh cases.  [default: vary, or the campaign's if that is not 0]",
)
@_seed
@options.workers
@options.site
@options.trust_code
def regress(directory: Path, **given: Any) -> Output:
    """Run a new agent on a campaign's cases; exit with 1 if it is worse than the old one."""
    from policyfuzz import regressing
    from policyfuzz_services.jobs.regress import gate_sentence

    done = regressing.regress(directory, **given)
    newly = done.failing_tests["newly_failing"]
    shown = ", ".join([*map(str, newly[:_SHOWN]), *["..."] * (len(newly) > _SHOWN)])
    lines = [
        f"Stored crashes  {done.fixed:,} fixed, {done.still_failing:,} still failing",
        *(
            f"  mode {own.mode:<8} {own.fixed:,} fixed, {own.still_failing:,} still failing"
            + (f": {own.rule}" if own.rule else "")
            for own in done.modes
        ),
        f"Stored passes   {done.still_passing:,} still passing, {done.newly_failing:,} newly "
        f"failing{f' (tests {shown})' * bool(newly)}",
        gate_sentence(done),
        *done.remark_lines(),
    ]
    if done.errors:
        lines.append(f"Broken: {done.errors:,} of the episodes ended in an error.")
    elif not (done.passed or done.worse):
        lines.append("Failed: with --strict, no stored case may crash.")
    else:
        lines.append("Passed." if done.passed else "Failed.")
    status = BROKEN if done.errors else 0 if done.passed else GATE_FAILED
    return Output(done.model_dump(), "\n".join(lines), status)

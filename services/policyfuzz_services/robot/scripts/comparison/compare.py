"""Compares a campaign file's robot with a recording, and turns the result into findings.

Each part is compared after the mistakes of the earlier parts have been corrected, so that one
mistake is named once, and not by each of its symptoms.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.robot.scripts.comparison import notices, stepping
from policyfuzz_services.robot.scripts.comparison.agents import Act, agent_difference
from policyfuzz_services.robot.scripts.comparison.controls import Build, ControlComparison
from policyfuzz_services.robot.scripts.comparison.differences import Difference, Gap
from policyfuzz_services.robot.scripts.comparison.laws import OFFSET
from policyfuzz_services.robot.scripts.comparison.models import (
    model_differences,
    skeleton_difference,
)
from policyfuzz_services.robot.scripts.comparison.observations import ObservationComparison
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.comparison.terms import DEFAULT_POSE
from policyfuzz_services.robot.setup import RobotSetup

Results = list[Difference | Gap]


@dataclass(frozen=True)
class Agent:
    """A campaign file's agent: its name in messages, and the function that runs it."""

    name: str
    act: Act


def compare(
    setup: RobotSetup, recording: Recording, build: Build, agent: Agent | None = None
) -> list[Finding]:
    """Returns a finding for each difference, mistakes first, and one for each part that agrees."""
    source, findings = recording.source, list[Finding]()
    for part, agreement, results in _compare_parts(setup, recording, build, agent):
        findings += [_finding(part, result, source) for result in results]
        if any(isinstance(result, Gap) for result in results):
            # Of the other parts, little or nothing is then left that was compared.
            agreement = f"all else is as in the {source}" if part == "observation" else ""
        elif agreement and results:
            agreement = f"apart from that, {agreement}"
        if agreement and not any(map(_is_mistake, results)):
            findings.append(Finding(name=part, passed=True, detail=agreement))
    findings += [Finding(name=source, passed=True, detail=remark) for remark in recording.remarks]
    return sorted(findings, key=lambda finding: (finding.passed, not finding.caution))


def _compare_parts(
    setup: RobotSetup, recording: Recording, build: Build, agent: Agent | None
) -> Iterator[tuple[str, str, Results]]:
    """Yields each part's name, what to say if it agrees, and its differences and gaps."""
    trace, source = recording.traces[0], recording.source
    if skeleton := skeleton_difference(setup.robot.model, trace.model):
        gap = Gap("all else", "the states of one scene do not fit the other")
        yield "model", "", [skeleton, gap]
        return
    rate, keys = stepping.compare_rate(setup, recording)
    yield "rate", f"{1 / setup.robot.step_seconds:.4g} actions a second, as in the {source}", rate
    controls = ControlComparison(
        build(setup.spec.replace(**keys)) if keys else setup, recording, build
    )
    observations = ObservationComparison(controls.corrected, recording)
    if observations.joint_order and recording.is_log and not recording.logged:
        # Without targets, only the observation shows the policy's order of joints.
        order = controls.adopt_order(
            observations.joint_order, lambda robot: _count(ObservationComparison(robot, recording))
        )
        controls.results.insert(0, order)
        observations = ObservationComparison(controls.corrected, recording)
    of_controls, of_inputs = _join_poses(controls, observations.results)
    yield "controls", f"the torques of {len(setup.robot.joints)} joints agree", of_controls
    width = sum(len(layout.columns) for layout in observations.layouts.values())
    steps = len(observations.table.rows)
    yield "observation", f"{width} values agree in {steps:,} steps", of_inputs
    if not recording.is_log:
        integrator = stepping.integrator_difference(controls.stated, trace)
        force = stepping.force_difference(observations.table.samples.replays[0])
        model = [
            *filter(None, [integrator, force]),
            *model_differences(controls.stated.robot.model, trace.model),
        ]
        yield "model", "bodies, joints, contacts and options agree", list(model)
        has_wrong_pose = any(
            isinstance(result, Difference) and result.key == DEFAULT_POSE
            for result in of_controls + of_inputs
        )
        yield "start", "", list(stepping.start_differences(controls.stated, trace, has_wrong_pose))
    if agent:
        other = agent_difference(agent.act, agent.name, observations)
        agreement = f"it gives the {source}'s actions on the {source}'s inputs"
        yield "agent", agreement, [other] if other else []
    else:
        yield "agent", "", [Gap("the agent", "the file names none")]


def _join_poses(controls: ControlComparison, of_inputs: Results) -> tuple[Results, Results]:
    """Returns the results of controls and inputs, with a wrong default pose named only once."""
    spec, of_controls = controls.stated.spec, list(controls.results)
    if spec.action_offset or any(term.offset for term in spec.actions):
        return of_controls, of_inputs
    is_observed = any(term.term == "joint_positions" for term in spec.terms)
    for place, result in enumerate(of_controls):
        if isinstance(result, Difference) and result.key.endswith(OFFSET):
            for seen in (other for other in of_inputs if isinstance(other, Difference)):
                if seen.key == DEFAULT_POSE and {*seen.names} == {*result.names}:
                    of_controls[place] = seen
                    return of_controls, [other for other in of_inputs if other is not seen]
            if not is_observed:
                of_controls[place] = replace(result, key=DEFAULT_POSE)
    return of_controls, of_inputs


def _is_mistake(result: Difference | Gap) -> bool:
    """Whether a result is a difference that fails the check."""
    return isinstance(result, Difference) and not result.is_harmless


def _count(observations: ObservationComparison) -> int:
    """Returns the number of mistakes in an observation."""
    return sum(map(_is_mistake, observations.results))


def _finding(part: str, result: Difference | Gap, source: str) -> Finding:
    """Returns the finding of a difference or a gap, whose notice has its facts."""
    notice: Notice
    if isinstance(result, Gap):
        return Finding.of(part, notices.NOT_COMPARED(subject=result.subject, reason=result.reason))
    kind = notices.HARMLESS_DIFFERENCE if result.is_harmless else notices.ADAPTER_DIFFERS
    facts = {name: getattr(result, name) for name in ("subject", "key", "file", "script", "names")}
    notice = kind(**facts, source=source)
    return Finding(name=part, passed=result.is_harmless, detail=notice.text, notice=notice)

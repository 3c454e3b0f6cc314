"""Finds out, from short runs, which of a script's calls are its policy steps."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import mode

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.harness.messages import (
    SHORTCUTS,
    Plan,
    Signature,
    Survey,
    SurveyedCall,
    SurveyRequest,
)
from policyfuzz_services.robot.scripts.harness.processes import ScriptProcesses

_SURVEY_SECONDS = (0.2, 10.0)
"""The longer survey is for a script that ignores its policy until the robot has stood up."""

_Role = tuple[Signature, int]
"""A network's signature, and how many calls with it came before since the last physics step."""


def make_plan(processes: ScriptProcesses) -> tuple[Plan, Survey]:
    """Returns the plan of a script's policy steps, and the survey that it rests on.

    The action is an output that is shown to move the robot, since disturbing any other would test
    nothing.
    """
    for seconds in _SURVEY_SECONDS:
        request = SurveyRequest(seconds=seconds)
        processes.shortcuts = ()
        survey: Survey = processes.ask(request)
        _choose_shortcuts(processes, request, survey)
        _refuse_unrepeatable(processes, request, survey)
        roles = _calls_by_role(survey.calls)
        for role, output in _possible_actions(survey, roles):
            nudged = replace(request, nudged_calls=frozenset(roles[role]), nudged_output=output)
            if _differs(processes, nudged, survey):
                return _plan_around(processes, nudged, survey, roles, role), survey
    raise SetupError(
        f"No output of the networks that {processes.name} calls moves the robot within "
        f"{_SURVEY_SECONDS[-1]:g} simulated seconds. If it waits for a key or a button before it "
        "uses its policy, make it start with the policy."
    )


def _differs(processes: ScriptProcesses, request: SurveyRequest, survey: Survey) -> bool:
    """Whether a run ends in another state than the survey's."""
    other: Survey = processes.ask(request)
    return other.final_state != survey.final_state


def _choose_shortcuts(processes: ScriptProcesses, request: SurveyRequest, survey: Survey) -> None:
    """Has all episodes take as many shortcuts as change no bit of the survey's run."""
    for count in range(len(SHORTCUTS) * survey.uses_torch, 0, -1):
        processes.shortcuts = SHORTCUTS[:count]
        with suppress(SetupError):
            if not _differs(processes, request, survey):
                return
    processes.shortcuts = ()


def _refuse_unrepeatable(
    processes: ScriptProcesses, request: SurveyRequest, survey: Survey
) -> None:
    """Refuses a script whose runs differ from each other, or depend on what it renders."""
    if _differs(processes, request, survey):
        raise SetupError(
            f"Two runs of {processes.name} with one seed differ, so a failure could not be "
            "replayed. It may depend on another thread or process, or on the date."
        )
    if survey.has_rendered and _differs(processes, replace(request, brightness=1), survey):
        raise SetupError(
            f"The policy of {processes.name} depends on rendered pictures, which a script does not "
            "get here."
        )


def _calls_by_role(calls: list[SurveyedCall]) -> dict[_Role, list[int]]:
    """Returns the indices of the calls of each network that is called again and again."""
    roles: dict[_Role, list[int]] = defaultdict(list)
    later_counts = Counter((call.substep, call.signature) for call in calls)
    earlier_counts: Counter[tuple[int, Signature]] = Counter()
    usual = {signature: count for (_, signature), count in later_counts.items()}
    for index, call in enumerate(calls):
        key = call.substep, call.signature
        # Calls beyond the usual number at one moment are a warm-up, which comes first.
        place = earlier_counts[key] - max(0, later_counts[key] - usual[call.signature])
        earlier_counts[key] += 1
        if place >= 0:
            roles[call.signature, place].append(index)
    return {role: indices for role, indices in roles.items() if len(indices) > 2}


def _possible_actions(survey: Survey, roles: dict[_Role, list[int]]) -> list[tuple[_Role, str]]:
    """Returns the networks' outputs, with the one that is most like an action first."""
    ranks = {}
    for role, indices in roles.items():
        call = survey.calls[indices[-1]]
        order = sum(other.substep == call.substep for other in survey.calls[: indices[-1]])
        for place, (name, size) in enumerate(call.output_sizes.items()):
            is_named = "action" in name.lower()
            ranks[role, name] = (not is_named, size != survey.control_count, -order, place)
    return sorted(ranks, key=ranks.__getitem__)


def _plan_around(
    processes: ScriptProcesses,
    nudged: SurveyRequest,
    survey: Survey,
    roles: dict[_Role, list[int]],
    actor: _Role,
) -> Plan:
    """Returns the plan in which the network with this role is the actor."""
    calls, steps = survey.calls, roles[actor]
    # First calls from other lines are a warm-up, unless their actions are used.
    usual = {calls[index].stack for index in steps[len(steps) // 2 :]}
    for stack, group in groupby(list(steps), lambda index: calls[index].stack):
        early = frozenset(group)
        if stack in usual or _differs(processes, replace(nudged, nudged_calls=early), survey):
            break
        steps = steps[len(early) :]
    substeps = [calls[index].substep for index in steps]
    members = []
    for indices in roles.values():
        regular = [index for index in indices if calls[index].substep >= substeps[0]]
        if [calls[index].substep for index in regular] == substeps and regular[0] <= steps[0]:
            members.append(regular[0])
    return Plan(
        data=survey.data,
        warm_up_calls=min(members),
        networks=tuple(calls[index].signature for index in sorted(members)),
        action_output=nudged.nudged_output,
        decimation=mode(after - before for before, after in pairwise(substeps)),
    )

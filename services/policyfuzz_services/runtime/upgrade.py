"""Upgrades stored documents of format 1 to today's format, as they are read.

The steps work on the raw JSON, before any model sees it, and change no file. Format 1 grew over
time, so each step looks at what a document holds and leaves alone what is already up to date.
upgrade_state.py does the same for a checkpoint's state, and docs/format.md lists the differences.
"""

import json
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any, TypeAlias

from policyfuzz_services.domain.notices.campaigns import EARLIER_REQUIREMENTS
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION, EARLIER_REMARK
from policyfuzz_services.domain.summary import FORMAT

Document: TypeAlias = dict[str, Any]
"""A JSON object. The private functions below change theirs in place."""

_FULL_CRASH_RULE_KEYS = {
    "terminated",
    "truncated",
    "return_below",
    "last_reward_below",
    "info",
    "function",
}
_LATER_ROBOT_REQUIREMENTS = ("no_hopping", "no_body_contact")


def upgrade_document(document: Document) -> None:
    """Upgrades in place any JSON file of format 1: a manifest, a study, a job or a result.

    Raises:
        KeyError, TypeError, ValueError: The document is damaged.
    """
    # Format 1 does not name the kind of a document, but each kind has a key that no other has.
    steps_by_key: dict[str, Callable[[Document], None]] = {
        "environment": _upgrade_manifest,
        "strategies": _upgrade_crash_rule,
        "spent": _upgrade_crash_rule,
        "sources": _upgrade_job,
        "failing_inputs": _upgrade_estimate,
        "agents": _upgrade_repair,
        "threshold": _upgrade_monitor_evaluation,
    }
    step = next((step for key, step in steps_by_key.items() if key in document), _upgrade_notices)
    try:
        step(document)
    except AttributeError as error:
        raise TypeError(f"a value has the wrong type: {error}") from error
    document["format"] = FORMAT


def upgrade_checkpoint(tensors: dict[str, bytes]) -> None:
    """Upgrades in place the summary among the byte tensors of a format-1 checkpoint file."""
    summary = json.loads(tensors["summary"])
    if "cautions" in tensors:
        summary["cautions"] = json.loads(tensors.pop("cautions"))
    _upgrade_notices(summary)
    tensors["summary"] = json.dumps(summary).encode()


def implied_verdict(
    plan: Document, estimates: dict[str, Document], envelope_digests: list[str]
) -> Document | None:
    """Returns the verdict of a finished sign-off that stored none, or None for any other plan.

    Such a sign-off is of format 1, and its one estimate decided it.

    Args:
        plan: The sign-off's plan.
        estimates: The folder's upgraded estimates by their digests, oldest first.
        envelope_digests: The digests of the folder's envelopes, oldest first.
    """
    if plan.get("identity") or "estimate" not in plan["spent"] or not estimates:
        return None
    digest, estimate = next(iter(estimates.items()))
    return {
        "estimate": digest,
        "envelope": envelope_digests[0] if envelope_digests else None,
        "evidence": estimate.get("evidence"),
        "gate": estimate.get("gate"),
    }


def _upgrade_notices(result: Document) -> None:
    """Turns the sentences in `remarks` and `cautions` into notices, if the result has none."""
    remarks = result.pop("remarks", [])
    # The first release did not tell cautions from other remarks.
    cautions = result.pop("cautions", remarks)
    if not result.get("notices"):
        result["notices"] = [
            (EARLIER_CAUTION if text in cautions else EARLIER_REMARK)(text=text).model_dump()
            for text in dict.fromkeys([*remarks, *cautions])
        ]


def _upgrade_manifest(manifest: Document) -> None:
    """Upgrades a campaign's manifest.json."""
    _upgrade_crash_rule(manifest)
    if manifest["environment"].get("robot"):
        _declare_robot_requirements(manifest["spec"], manifest["environment"])


def _declare_robot_requirements(spec: Document, environment: Document) -> None:
    """Writes into a robot's spec the default requirements that its campaign ran with.

    The spec would otherwise get today's defaults, and its tests would replay differently. The
    earlier defaults are laxer, so a notice keeps them from passing a gate.
    """
    stored = environment.get("requirements")
    # The signal `steady_ahead` came with today's defaults.
    if not stored or "steady_ahead" in environment.get("signals", {}):
        return
    declared = spec["env"].get("requirements") or {}
    spec["env"]["requirements"] = dict.fromkeys(_LATER_ROBOT_REQUIREMENTS) | declared | stored
    if defaults := [name for name in stored if name not in declared]:
        notice = EARLIER_REQUIREMENTS(requirements=defaults)
        spec["agent"].setdefault("notices", []).append(notice.model_dump())


def _upgrade_crash_rule(holder: Document) -> None:
    """Upgrades the crash rule in the `spec` of a manifest, a study, a plan or a job's parameters.

    A rule used to be stored with every key. False and an empty text then meant unset, and the rule
    replaced the task's known failure, where today's adds to it.
    """
    rule = holder["spec"]["env"].get("crash") if holder.get("spec") else None
    if not rule or set(rule) != _FULL_CRASH_RULE_KEYS:
        return
    for key, value in rule.items():
        if value is False or value == "":
            rule[key] = None
    rule["replaces_known"] = True


def _upgrade_estimate(estimate: Document) -> None:
    """Upgrades an estimate. One that has only `passed` gets the gate that it had at the time."""
    _upgrade_notices(estimate)
    if "gate" in estimate or estimate.get("passed") is None:
        return
    if estimate["passed"]:
        gate = "pass"
    elif estimate["low"] > estimate["at_most"]:
        gate = "fail"
    else:
        gate = "inconclusive"
    estimate.update(gate=gate, evidence=gate, options={"at_most": estimate["at_most"]})


def _upgrade_repair(repair: Document) -> None:
    """Upgrades the record of a repair, which named its files by local paths."""
    _upgrade_notices(repair)
    # The agents of a study lie in one folder, whose name is that of the repair.
    depth = 2 if sum(agent["source"] != "control" for agent in repair["agents"]) > 1 else 1
    for agent in repair["agents"]:
        for key in ("file", "statistics"):
            agent[key] = agent[key] and _file_reference(agent[key], "repairs", depth)


def _upgrade_monitor_evaluation(evaluation: Document) -> None:
    """Upgrades the evaluation of a monitor, which named its file by a local path."""
    _upgrade_notices(evaluation)
    evaluation["file"] = _file_reference(evaluation["file"], "monitors", depth=1)


def _file_reference(path: str, subfolder: str, depth: int) -> str:
    """Returns a local path from the campaign's `subfolder` on, or else its last `depth` parts."""
    if path.startswith("{"):
        # A server's result names its files in this way, for the client to resolve.
        return path
    parts = PureWindowsPath(path).parts
    if subfolder in (last := parts[-3:]):
        return "/".join(last[last.index(subfolder) :])
    return "/".join(parts[-depth:])


def _upgrade_job(job: Document) -> None:
    """Upgrades a server's job.json: the job's parameters, progress, result and campaign."""
    kind = job["summary"]["kind"]
    _upgrade_crash_rule(job["spec"][kind])
    if summary := job["summary"]["progress"].get("campaign"):
        _upgrade_notices(summary)
    if job.get("result"):
        result = json.loads(job["result"])
        _upgrade_job_result(kind, result)
        job["result"] = json.dumps(result)
    job["summary"]["campaign"] = _campaign_of_job(job)


def _campaign_of_job(job: Document) -> str:
    """Returns the id of a format-1 job's campaign or study: its first input, or what it created."""
    first_source = next(iter(job["sources"].values()), "")
    if first_source.startswith(("campaigns/", "jobs/")):
        return str(first_source.split("/")[1])
    signoff = job["spec"].get("signoff") or {}
    return str(job["summary"]["id"]) if job["spec"].get("study") or signoff.get("out") else ""


def _upgrade_job_result(kind: str, result: Document) -> None:
    """Upgrades the result that a server keeps for a finished job of this kind."""
    if kind == "signoff":
        _upgrade_signoff(result)
    elif kind == "regress":
        _upgrade_regression(result)
    elif kind == "study":
        for part in (result["report"], *result["campaigns"]):
            _upgrade_notices(part)
    elif kind in ("train_monitor", "evaluate_monitor"):
        for evaluation in result["evaluations"]:
            upgrade_document(evaluation)
    elif "format" in result:
        upgrade_document(result)
    else:
        _upgrade_notices(result)


def _upgrade_signoff(signoff: Document) -> None:
    """Upgrades a sign-off's result with its stages. One without a gate gets its estimate's."""
    for part in (signoff, signoff["campaign"], signoff["report"]):
        _upgrade_notices(part)
    for stage in ("triage", "envelope", "estimate"):
        if signoff[stage]:
            upgrade_document(signoff[stage])
    signoff.pop("passed", None)
    if "gate" not in signoff:
        gate = signoff["estimate"].get("gate")
        signoff.update(gate=gate, evidence=gate)


def _upgrade_regression(regression: Document) -> None:
    """Upgrades a regression's result, in which `gate` may hold the paired counts."""
    _upgrade_notices(regression)
    if isinstance(regression["gate"], dict):
        gate = "pass" if regression["passed"] else "fail"
        regression.update(paired=regression["gate"], gate=gate, evidence=gate)

"""What a repair showed, in plain sentences."""

from policyfuzz_services.domain.jobs.repair import (
    CONTROL,
    RETURN_TOLERANCE,
    SIGNIFICANCE,
    Repair,
    RepairedAgent,
    keeps_return,
)
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import counted, number
from policyfuzz_services.reporting.regress_text import check_phrase


def finding(repair: Repair) -> list[str]:
    repaired = [agent for agent in repair.agents if agent.source != CONTROL]
    if len(repaired) == 1:
        (agent,) = repaired
        sentences = [_verdict(agent), *_details(agent, repair)]
    else:
        agent = min(repaired, key=lambda each: (not each.better, each.failures.after))
        better = sum(each.better for each in repaired)
        sentences = [
            f"{better} of {len(repaired)} repairs made the agent better.",
            f"With the crashes of {agent.source}, which did best, it {_failures(agent)}.",
        ]
    for control in (each for each in repair.agents if each.source == CONTROL):
        sentences.append(f"The control, trained without the crashes, {_failures(control)}.")
    return [*sentences, *notice_text.lines(repair.notices)]


def _verdict(agent: RepairedAgent) -> str:
    failures, returns = agent.failures, agent.mean_return
    if agent.better:
        opening = "The agent got better"
    elif failures.p_worse < SIGNIFICANCE:
        opening = "The agent got worse"
    elif agent.worse_on:
        opening = f"The agent got worse on {check_phrase(agent.worse_on)}"
    elif not keeps_return(returns.before, returns.after):
        opening = (
            f"The agent did not get better, and lost over {RETURN_TOLERANCE:.0%} of its return"
        )
    else:
        opening = "The agent did not get measurably better"
    return f"{opening}: it {_failures(agent)}."


def _failures(agent: RepairedAgent) -> str:
    paired = agent.failures
    chance = paired.p_worse if paired.broken > paired.fixed else paired.p_better
    return (
        f"fails on {paired.after / paired.cases:.2%} of {counted(paired.cases, 'held-out case')}, "
        f"against {paired.before / paired.cases:.2%} before ({paired.fixed:,} fixed, "
        f"{paired.broken:,} newly broken; p = {chance:.2g})"
    )


def _details(agent: RepairedAgent, repair: Repair) -> list[str]:
    returns = agent.mean_return
    sentences = [f"Its mean return went from {number(returns.before)} to {number(returns.after)}."]
    if not agent.better and not agent.failures.before:
        sentences.append("The original passes every held-out case; raise --held-out to see a gain.")
    for strategy, fuzzed in agent.fuzzed.items():
        distinct = fuzzed.distinct_crashes
        sentences.append(
            f"A new {strategy} campaign of {counted(fuzzed.tests, 'test')} finds "
            f"{counted(distinct.after, 'distinct crash')}, against {number(distinct.before)}."
        )
    if agent.action_shift is not None:
        measure = "of its choices changed" if repair.discrete_actions else "of their range"
        subject = "" if repair.discrete_actions else "its actions moved by "
        scale = repair.validator_shift
        beside = "" if scale is None else f"; the validator's differ by {scale:.1%}"
        sentences.append(
            f"On passing episodes {subject}{agent.action_shift:.1%} {measure}{beside}."
        )
    return sentences

"""Compares each of the policy's inputs, as a campaign file declares it, with the recorded one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.robot.scripts.comparison import histories
from policyfuzz_services.robot.scripts.comparison.differences import Difference, Gap, format_list
from policyfuzz_services.robot.scripts.comparison.placement import place_terms
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.comparison.table import Table, Values
from policyfuzz_services.robot.scripts.comparison.terms import TermCheck, describe_columns
from policyfuzz_services.robot.scripts.derivation.networks import Stretch, Wiring
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT

_GROUPS = "env.robot.observation_groups"
_FEWEST_ROWS = 10


class ObservationComparison:
    """The differences in all of the policy's inputs."""

    def __init__(self, setup: RobotSetup, recording: Recording) -> None:
        """Pairs the file's inputs with the recorded ones, and compares each pair."""
        self.table = Table(setup, recording)
        self.layouts = self.table.samples.replays[0].frame.layouts
        self.joint_order: list[str] = []
        """The order in which the recorded input has the policy's joints, if that is another."""
        self.stretches: dict[str, Stretch] = {}
        """Where the recording has each of the file's inputs."""
        self.results: list[Difference | Gap] = list(self._pair_inputs())
        for name in setup.spec.groups:
            if stretch := self.stretches.get(name or OBSERVATION):
                self.results += self._compare_group(name, stretch)
        self.results = list(_merged(self.results))

    def _pair_inputs(self) -> Iterator[Difference | Gap]:
        """Fills `stretches`, and yields the inputs that only one side has."""
        recording = self.table.recording
        trace = recording.traces[recording.ordinary - 1]
        holds_motion = self.table.setup.spec.task_name == "tracking"
        skips_time = holds_motion and TIME_INPUT not in self.layouts
        left = list(Wiring(trace, recording.action_output, skips_time).groups.values())
        sizes = {name: len(layout.columns) for name, layout in self.layouts.items()}
        if len(left) == 1 and sum(sizes.values()) == _width(whole := left[0]):
            # The agent joins the groups into one input.
            bounds = (whole.start + np.cumsum([0, *sizes.values()])).tolist()
            left = [replace(whole, start=a, stop=b) for a, b in pairwise(bounds)]
        rules: tuple[Callable[[str, Any], bool], ...] = (
            lambda name, stretch: stretch.input == name and _width(stretch) == sizes[name],
            lambda name, stretch: _width(stretch) == sizes[name],
            lambda name, stretch: stretch.input == name,
            lambda name, stretch: name != TIME_INPUT,
        )
        for is_match in rules:
            for name in [name for name in sizes if name not in self.stretches]:
                if stretch := next((s for s in left if is_match(name, s)), None):
                    self.stretches[name] = stretch
                    left.remove(stretch)
        for name in [name for name in sizes if name not in self.stretches]:
            subject = f"the input {name}"
            if recording.is_log:
                yield Gap(subject, f"the log has no obs_{name}")
            else:
                yield Difference(
                    subject=subject, key=_GROUPS, file=f"{sizes[name]} values", script="none"
                )
        for stretch in left:
            script = f"{_width(stretch)} values"
            yield Difference(
                subject=f"the input {stretch.input}", key=_GROUPS, file="none", script=script
            )

    def _compare_group(self, name: str, stretch: Stretch) -> Iterator[Difference | Gap]:
        """Yields the differences in one input: in its history, and then column by column."""
        table, group = self.table, self.table.setup.spec.groups[name]
        group_key, where = (f"{_GROUPS}.{name}", f" in {name}") if name else ("env.robot", "")
        list_key = f"{group_key}.{'terms' if name else 'observation'}"
        stack, terms = histories.stated_stack(group)
        table.skip_first(max(term.age for _, term in terms))
        if table.is_ordinary.sum() < _FEWEST_ROWS:
            yield Difference(
                subject=f"the episode{where}",
                key="env.robot.endings",
                file=f"ends before {_FEWEST_ROWS} steps can be compared",
                script="goes on",
            )
            return
        all_steps, recorded = table.recorded(stretch.values)
        theirs, by_age = histories.find_stack(all_steps, table.samples.steps)
        yield from histories.stack_differences(stack, theirs, group_key, where)
        filling = histories.first_filling(all_steps[0], by_age)
        if (
            stack.length > 1
            and not table.recording.is_log
            and filling not in (None, group.history_start)
        ):
            yield Difference(
                subject=f"the start of the history{where}",
                key=f"{group_key}.history_start",
                file=group.history_start,
                script=str(filling),
            )
        frame = recorded.select(by_age[0])
        largest = float(np.abs(frame.numbers).max())
        checks = [TermCheck(term, f"{list_key}[{at}]", table, largest) for at, term in terms]
        yield from self._compare_frame(checks, frame, all_steps[:, by_age[0]], list_key, where)

    def _compare_frame(
        self, checks: list[TermCheck], frame: Values, all_steps: Array, list_key: str, where: str
    ) -> Iterator[Difference | Gap]:
        """Yields how the terms under `list_key` differ from the newest frame, in its order."""
        shown = np.array([check.shown_in(frame) for check in checks])
        places, gaps = place_terms([check.values.width for check in checks], shown)

        def compare(check: TermCheck, columns: range) -> list[Difference | Gap]:
            """Returns how a term differs from some columns of the frame."""
            part = slice(columns.start, columns.stop)
            return list(check.compare(frame.select(part), all_steps[:, part]))

        found: list[tuple[int, Difference | Gap]] = []
        for index, check in enumerate(checks):
            label = check.term.label
            if columns := places.get(index):
                results = compare(check, columns)
                beside = [g for g in gaps if g.stop == columns.start or g.start == columns.stop]
                if beside and any(
                    isinstance(r, Difference) and r.key == check.key for r in results
                ):
                    # The recorded term is another one, and wider.
                    gaps = [gap for gap in gaps if gap not in beside]
                    start, stop = (
                        min(columns.start, beside[0].start),
                        max(columns.stop, beside[-1].stop),
                    )
                    results = compare(check, range(start, stop))
                found += [(columns.start, result) for result in results]
                self.joint_order = self.joint_order or check.joint_order
            else:
                extra = Difference(
                    subject=f"the term {label}{where}",
                    key=check.key,
                    file=f"{check.values.width} values",
                    script="none",
                    names=[label],
                )
                found.append((sum(other.values.width for other in checks[:index]), extra))
        for gap in gaps:
            part = slice(gap.start, gap.stop)
            earlier = [checks[i].term.label for i, span in places.items() if span.stop == gap.start]
            missing = Difference(
                subject=f"the term after {earlier[0]}{where}"
                if earlier
                else f"the first term{where}",
                key=list_key,
                file="missing",
                script=describe_columns(frame.select(part), all_steps[:, part], self.table),
            )
            found.append((gap.start, missing))
        if (order := sorted(places, key=lambda index: places[index].start)) != sorted(order):
            labels = [check.term.label for check in checks]
            first = min(
                places[a].start for a, b in zip(order, sorted(order), strict=True) if a != b
            )
            found.append((first, _order_difference(labels, order, list_key, where)))
        yield from (result for _, result in sorted(found, key=lambda pair: pair[0]))


def _order_difference(labels: list[str], order: list[int], key: str, where: str) -> Difference:
    """Returns the difference of a recording that has the file's terms in this order."""
    own = sorted(order)
    moved = [term for term, other in zip(own, order, strict=True) if term != other]
    if len(moved) > 2:
        blocks = SequenceMatcher(a=own, b=order, autojunk=False).get_matching_blocks()
        kept = {term for block in blocks for term in own[block.a : block.a + block.size]}
        moved = [term for term in own if term not in kept]
    names = list(dict.fromkeys(labels[term] for term in moved))
    return Difference(
        subject=f"the place of {' and '.join(names)}{where}",
        key=key,
        file=format_list([labels[term] for term in own]),
        script=format_list([labels[term] for term in order]),
        names=names,
    )


def _merged(results: list[Difference | Gap]) -> Iterator[Difference | Gap]:
    """Yields each result once, though several terms, ages or inputs may show it."""
    twins: dict[object, list[Difference | Gap]] = defaultdict(list)
    for result in results:
        if isinstance(result, Gap):
            twins[result].append(result)
        else:
            is_order = result.key.endswith(".joints")
            twins["" if is_order else result.subject, result.file, result.script].append(result)
    for first, *others in twins.values():
        if isinstance(first, Difference):
            same = [first, *(other for other in others if isinstance(other, Difference))]
            names = list(dict.fromkeys(name for twin in same for name in twin.names))
            first = replace(first, names=names, is_harmless=all(twin.is_harmless for twin in same))
            if first.key.endswith(".joints"):
                first = replace(first, subject=f"the order of the joints in {' and '.join(names)}")
        yield first


def _width(stretch: Stretch) -> int:
    """Returns the number of columns in a stretch."""
    return stretch.stop - stretch.start

"""Names what happened in an episode that met the crash rule: a fall, a drop or another ending."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import (
    CRASH_RULE_MARGIN,
    DROP,
    FALL,
    MET_CRASH_RULE,
    SCRIPT_STOP,
    ending_margin_name,
    ending_verb,
    margin_name,
)
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.reporting.phrases import format_count, join_words

if TYPE_CHECKING:
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

T = TypeVar("T")

_NOUNS = {FALL: "fall", DROP: "drop of the object", SCRIPT_STOP: "stop of the script"}
_FALLING_TASKS = ("Hopper", "Walker2d", "Humanoid")


def known_endings(manifest: Manifest) -> list[str] | None:
    """Returns the names of the endings that make up the crash rule; None if they have none."""
    if robot := manifest.environment.robot:
        return robot.endings
    return [FALL] if _crashes_by_falling(manifest.spec.env) else None


def robot_endings(info: EnvironmentInfo) -> list[str]:
    """Returns the endings that have margins of their own, as a robot's do."""
    return info.robot.endings if info.robot else []


def met_endings(endings: Sequence[str], extras: Mapping[str, Any]) -> list[str]:
    """Returns the endings whose margins are below zero in one episode's extras."""
    return [ending for ending in endings if (extras.get(ending_margin_name(ending)) or 0) < 0]


def read_ending_counts(directory: "CampaignDirectory") -> dict[str, int]:
    """Returns how many of a campaign's tests met each of its robot's endings."""
    endings = robot_endings(directory.manifest.environment)
    counts = Counter(dict.fromkeys(endings, 0))
    if endings and directory.summary().crashes:
        margins = list(map(ending_margin_name, endings))
        for table in directory.tables(["outcome", *(f"extra_{name}" for name in margins)]):
            crashed = table["outcome"].to_numpy() == "crash"
            extras = {name: table[f"extra_{name}"].to_numpy()[crashed] for name in margins}
            counts.update(count_endings(endings, extras))
    return dict(counts)


def count_endings(endings: Sequence[str], extras: Arrays) -> dict[str, int]:
    """Returns how many of a robot's episodes met each of its endings."""
    return {ending: int(np.sum(extras[ending_margin_name(ending)] < 0)) for ending in endings}


def format_ending_counts(counts: Mapping[str, int], noun: str) -> str:
    """Returns the counts that are not 0, such as "falls in 9 tests and ends in far in 1 test"."""
    return join_words(
        [f"{ending_verb(name)} in {format_count(n, noun)}" for name, n in counts.items() if n]
    )


@dataclass(frozen=True)
class CrashWords:
    """The words for a crash rule, which results know only as the check "crash rule"."""

    endings: Sequence[str] | None
    """The names of the rule's endings; empty if there is no rule, and None if they are unknown."""

    @classmethod
    def of(cls, manifest: Manifest) -> "CrashWords":
        """Returns the words for a campaign's crash rule."""
        return cls(known_endings(manifest))

    @property
    def has_rule(self) -> bool:
        """Whether anything but a broken requirement is a failure."""
        return self.endings is None or bool(self.endings)

    @property
    def verb(self) -> str:
        """What an agent does that meets the rule, such as "falls or ends in too_far"."""
        return " or ".join(map(ending_verb, self.endings or [])) or "crashes"

    @property
    def demand(self) -> str:
        """What the rule asks of an agent, such as "no fall"."""
        nouns = [f"no {_NOUNS.get(name, f'ending {name}')}" for name in self.endings or []]
        return join_words(nouns) or "no crash, as the environment defines one"

    def label(self, check: str) -> str:
        """Returns a check's label in a list of rates: what the agent does, or a requirement."""
        return self.verb if check == CRASH_RULE_MARGIN and self.endings else check

    def subject(self, check: str) -> str:
        """Returns a check as it reads after "worse on", such as "how often it falls"."""
        return f"how often it {self.verb}" if self.label(check) != check else check

    def margin_label(self, check: str) -> str:
        """Returns a check's name beside its margin, such as "fall" or that of a requirement."""
        return " or ".join(self.endings or [check]) if check == CRASH_RULE_MARGIN else check

    def labelled(self, by_check: Mapping[str, T]) -> dict[str, T]:
        """Returns the figures of the checks that there are, by their labels."""
        return {self.label(check): value for check, value in self.existing(by_check).items()}

    def existing(self, by_check: Mapping[str, T]) -> dict[str, T]:
        """Returns figures by check, without those of a crash rule that has no ending."""
        return {
            c: value for c, value in by_check.items() if self.has_rule or c != CRASH_RULE_MARGIN
        }

    def failures(self, checks: Iterable[str], met: Sequence[str] = ()) -> list[str]:
        """Returns a phrase for each broken check, such as "falls" or "breaks upright".

        `met` names the endings that were met, if the rule has several.
        """
        phrases = []
        for check in checks:
            if check == CRASH_RULE_MARGIN:
                phrases += list(map(ending_verb, met)) or [self.verb]
            else:
                phrases.append(f"breaks {check}")
        return phrases


def episode_failures(manifest: Manifest, extras: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each way in which one crash failed, given its extras."""
    info = manifest.environment
    checks = [CRASH_RULE_MARGIN] if extras.get(MET_CRASH_RULE, 1) == 1 else []
    checks += [name for name in info.requirements if (extras[margin_name(name)] or 0) < 0]
    return CrashWords.of(manifest).failures(checks, met_endings(robot_endings(info), extras))


def extras_in_row(extras: Arrays, row: int = 0) -> dict[str, Any]:
    """Returns the extras of one episode of a batch."""
    return {name: column[row] for name, column in extras.items()}


def stored_extras(test: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the extras of one stored or exported test, among its other columns."""
    return {column.removeprefix("extra_"): value for column, value in test.items()}


def _crashes_by_falling(env: EnvironmentSpec) -> bool:
    """Returns whether the crash rule of an environment that is no robot is known to be a fall."""
    is_termination = not env.crash or env.crash.is_termination_alone
    is_usual = is_termination and not (env.arguments or env.wrappers)
    is_known_task = is_usual and env.name.rpartition("-v")[0] in _FALLING_TASKS
    return is_known_task or env.name == "bipedal-walker"

"""What a spec says about the endings that are failures. environment.proto specifies each field."""

from typing import Any

from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import Model, Real, omitted_unless_set

_EARLIER_CRASH_KEYS = {
    "terminated",
    "truncated",
    "return_below",
    "last_reward_below",
    "info",
    "function",
}


class CrashRule(Model):
    """An ending that is false has been declared to be fine; one that is None has not."""

    terminated: bool | None = omitted_unless_set(None)
    truncated: bool | None = omitted_unless_set(None)
    truncated_early: bool | None = omitted_unless_set(None)
    return_below: Real | None = omitted_unless_set(None)
    last_reward_below: Real | None = omitted_unless_set(None)
    info: str | None = omitted_unless_set(None, min_length=1)
    function: str | None = omitted_unless_set(None, min_length=1)
    replaces_known: bool = omitted_unless_set(False)
    """Set for the rules that earlier releases stored, which left out the known failure."""

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, value: Any) -> Any:
        return {value: True} if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_release(cls, values: Any) -> Any:
        """Upgrades a rule that was stored with every key, in which false meant unset."""
        if not (isinstance(values, dict) and set(values) == _EARLIER_CRASH_KEYS):
            return values
        unset = {key: None for key in ("terminated", "truncated") if values[key] is False}
        blank = {key: None for key in ("info", "function") if values[key] == ""}
        return values | unset | blank | {"replaces_known": True}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        keys = [key for key in type(self).model_fields if key != "replaces_known"]
        if all(getattr(self, key) is None for key in keys):
            raise ValueError(f"should set at least one of {', '.join(keys)}")
        return self

    @property
    def can_hold(self) -> bool:
        """Whether it names a failure, and not only endings that are fine."""
        is_by_ending = self.terminated or self.truncated or self.truncated_early
        return bool(is_by_ending or self.reads_rewards or self.info or self.function)

    @property
    def is_termination_alone(self) -> bool:
        return bool(self.terminated) and not self.replace(terminated=None).can_hold

    @property
    def reads_rewards(self) -> bool:
        return self.return_below is not None or self.last_reward_below is not None

    def added_to(self, known: "CrashRule | None") -> Self:
        """Returns this rule with the known failure, unless it declares that ending to be fine."""
        if known is None or self.replaces_known:
            return self
        added: dict[str, Any] = {}
        if self.terminated is None:
            added["terminated"] = known.terminated
        if self.truncated is None:
            added["truncated"] = known.truncated
        # A penalty comes with a termination, and marks a real failure whatever the user's bound.
        if known.last_reward_below is not None and self.terminated is not False:
            bounds = (known.last_reward_below, self.last_reward_below)
            added["last_reward_below"] = max(bound for bound in bounds if bound is not None)
        # A bound on the return is a matter of judgement, so the user's own takes its place.
        if self.return_below is None and self.truncated is not False:
            added["return_below"] = known.return_below
        return self.replace(**added)

"""The validation service, in the caller's process."""

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import MET_CRASH_RULE
from policyfuzz_services.domain.records import Verdict, Verdicts
from policyfuzz_services.domain.services import CrashClaim, Rollout, Simulation, Task


class LocalValidation:
    """Checks whether crashes were avoidable, by running the validator on the same cases."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def validate(self, claim: CrashClaim) -> Task[Verdicts]:
        """Runs the validator on the crashes' cases, and calls a crash valid if it passes there.

        Where the environment measures progress, the validator must also get further than an agent
        that met the crash rule.
        """
        env = claim.env.with_wrappers_of(claim.validator)
        info = self._simulation.describe(env)
        progress = info.progress_extra
        if progress and np.shape(claim.extras.get(progress, ())) != (len(claim.cases),):
            raise SetupError(f"The claim needs the agent's extra {progress!r} for each case.")
        rollout = Rollout(env=env, policy=claim.validator, cases=claim.cases)
        results = yield from self._simulation.rollout(rollout)

        valid = weak = results.passed
        if progress:
            # Standing still never fails, and proves nothing.
            beyond = results.extras[progress] > claim.extras[progress] + info.progress_margin
            # An agent that only broke a requirement may well have gone all the way.
            valid = valid & (beyond | (claim.extras.get(MET_CRASH_RULE, 1) == 0))
        if info.low_return is not None:
            weak = weak & (results.returns >= info.low_return)
        columns = {"outcome": results.outcomes, "return": results.returns, **results.extras}
        extras = {f"validator_{name}": column for name, column in columns.items()}
        # An episode that broke or was refused shows nothing, so the crash still counts.
        unproven = np.where(results.complete, Verdict.UNCONFIRMED, Verdict.UNCHECKED)
        return Verdicts(
            verdicts=np.where(valid, Verdict.VALID, unproven).astype(np.int8),
            extras={k: v.astype(np.float64) for k, v in (extras | {"weak_verdict": weak}).items()},
            errors=results.errors,
        )

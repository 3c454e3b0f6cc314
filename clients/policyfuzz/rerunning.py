"""Services in this process that can run a stored campaign's policies without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.scratch import scratch_folder
from policyfuzz_services.wiring.embedded import embedded


@contextmanager
def rerunning(
    campaign: CampaignDirectory, code: CodeAccess, workers: int | None
) -> Iterator[tuple[Backends, Runner]]:
    workers = Resources.parse({"workers": workers}, "Invalid option").workers
    campaign.verify()
    with (
        scratch_folder() as scratch,
        embedded(scratch, code, workers) as backends,
        Runner(backends.simulation, backends.workers) as runner,
    ):
        for policy in campaign.manifest.spec.policies:
            backends.metrics.put_policy(campaign.policies.get_policy(policy.policy))
        yield backends, runner

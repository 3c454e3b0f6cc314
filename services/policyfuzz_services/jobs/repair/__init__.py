"""The job that trains a copy of an agent on its failures. See docs/repair.md."""

from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.repair.models import Repair, RepairSpec


class RepairJob(Job[RepairSpec, Repair]):
    """Train a copy of the agent on a campaign's crashes, and measure whether it got better."""

    name = "repair"
    spec, result = RepairSpec, Repair
    work = "job:repair"
    text = "report:repair_lines"
    section = "report:repair_section"
    is_resumable = True

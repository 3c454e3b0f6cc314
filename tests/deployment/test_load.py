"""Many clients and many campaigns on one stack of plain processes."""

import psutil
import pytest

from policyfuzz_services.domain.limits import MIB
from tests.deployment.scenarios import LEVEL_MEGABYTES, run_clients
from tests.support.stack import Stack
from tests.support.waiting import until


def footprint(stack, name):
    until(lambda: not stack.measured(name, "policyfuzz_open_calls"))
    process = psutil.Process(stack.processes[name].pid)
    return sum(member.memory_info().rss for member in [process, *process.children()]) / MIB


@pytest.mark.slow
def test_eight_clients_all_finish_and_memory_levels_off(tmp_path):
    # As in the image.
    with Stack(tmp_path, environment={"MALLOC_ARENA_MAX": "2"}, forked=False) as stack:
        summaries = run_clients(stack.server, rounds=3)
        warm = {name: footprint(stack, name) for name in stack.addresses}
        summaries += run_clients(stack.server, rounds=4)
        growth = {name: footprint(stack, name) - warm[name] for name in warm}
        assert max(growth.values()) < LEVEL_MEGABYTES, growth

        assert len({summary.id for summary in summaries}) == 56
        for total in ("tests", "crashes"):
            counted = stack.measured("metrics", f"policyfuzz_{total}_total", env="mountain-car")
            assert counted == sum(getattr(summary, total) for summary in summaries) > 0
        submits = {"method": "CampaignService/Submit", "code": "OK"}
        assert stack.measured("campaign", "policyfuzz_call_seconds_count", **submits) == 56

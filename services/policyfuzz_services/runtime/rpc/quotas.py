"""What one server grants its callers. docs/reference.md lists these."""

from policyfuzz_services.domain.limits import MIB

STREAMS = 192
SINGLE_CALLS = 48
# Each open call holds a thread. The spare ones answer health checks and send refusals.
THREADS = STREAMS + SINGLE_CALLS + 16
IDLE_SECONDS = 600.0
JOINED_BYTES = 4_096 * MIB  # a checkpoint, a snapshot or a batch of results that comes in parts

"""The log of a server, in which a line names the campaign that it is about."""

import logging
from contextvars import ContextVar

current_campaign: ContextVar[str] = ContextVar("current_campaign", default="")

# Outside the package's own tree of loggers, so that an embedded run stays quiet.
events = logging.getLogger("policyfuzz.events")


def configure_service_logging(service: str) -> None:
    """Sets up a server's log, whose lines name the service and the current campaign."""
    line = f"%(asctime)s %(levelname)s {service} %(campaign)s%(message)s"
    logging.basicConfig(format=line, force=True)
    logging.root.handlers[0].addFilter(_add_campaign_to_record)
    events.setLevel(logging.INFO)


def _add_campaign_to_record(record: logging.LogRecord) -> bool:
    """Adds the current campaign's name to a log record, and lets every record pass."""
    campaign = current_campaign.get()
    record.campaign = f"campaign={campaign!r} " if campaign else ""
    return True

"""The log of a server, in which a line names the campaign that it is about."""

import logging
from contextvars import ContextVar

current_campaign: ContextVar[str] = ContextVar("current_campaign", default="")

# Outside the package's own tree of loggers, so that an embedded run stays quiet.
events = logging.getLogger("policyfuzz.events")


def configure_service_logging(service: str) -> None:
    logging.basicConfig(
        format=f"%(asctime)s %(levelname)s {service} %(campaign)s%(message)s", force=True
    )
    logging.root.handlers[0].addFilter(_name_campaign)
    events.setLevel(logging.INFO)


def _name_campaign(record: logging.LogRecord) -> bool:
    campaign = current_campaign.get()
    record.campaign = f"campaign={campaign!r} " if campaign else ""
    return True

"""Names for campaigns and jobs whose user gives none."""

import re
import secrets
from datetime import datetime


def new_name(subject: str, strategy: str | None = None) -> str:
    words = [
        subject.rpartition(":")[2],
        strategy,
        f"{datetime.now():%Y%m%d-%H%M%S}",
        secrets.token_hex(4),
    ]
    return re.sub(r"[^\w.-]+", "_", "-".join(word[:60] for word in words if word))

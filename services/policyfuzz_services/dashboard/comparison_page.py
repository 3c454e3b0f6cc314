"""Two campaigns side by side, and the paired test of their agents."""

import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.dashboard.stored import StoredCampaign
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.regress.models import RegressSpec
from policyfuzz_services.reporting import side_by_side
from policyfuzz_services.runtime.files import generate_name

pages = flask.Blueprint("comparison", __name__)


@pages.get("/compare")
def show() -> str:
    chosen = {side: flask.request.args.get(side, "") for side in "ab"}
    pair = list(map(StoredCampaign, chosen.values())) if all(chosen.values()) else []
    sides = [side_by_side.Side(own.overview, own.evidence) for own in pair]
    return flask.render_template(
        "comparison.html",
        names=[own.id for own in site().queries.listing() if own.summary],
        chosen=chosen,
        pair=pair,
        section=sides and side_by_side.section(*sides),
        notices=[
            *(notice for own in pair for notice in own.damage),
            *(sides and side_by_side.notices(*sides)),
        ],
    )


@pages.post("/compare")
def regress() -> ResponseReturnValue:
    old, new = (StoredCampaign(flask.request.args[side]) for side in "ab")
    agent = new.manifest.spec.agent
    site().campaigns.upload(new.file(f"policies/{agent.policy}.safetensors"))
    # It is to run as it did in its own campaign, and to take nothing from the old agent.
    stated = ["wrappers", "stochastic", "frame_stack", "statistics"]
    work = RegressSpec.model_validate({"campaign": old.name, "agent": agent, "stated": stated})
    job = site().jobs.submit(JobSpec(regress=work), generate_name("regress", old.tag))
    return flask.redirect(flask.url_for("job.show", name=job.id), 303)

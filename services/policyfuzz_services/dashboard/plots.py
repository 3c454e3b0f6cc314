"""The plots of a campaign's search, each at its own address so that the page need not wait."""

import flask

from policyfuzz_services.dashboard.site import site
from policyfuzz_services.reporting import progress_plots

pages = flask.Blueprint("plot", __name__, url_prefix="/plot")


@pages.get("/discovery/<path:name>")
def discovery(name: str) -> flask.Response:
    names = [name, *flask.request.args.getlist("beside")[:1]]
    return _svg(
        progress_plots.discovery_curves({own: site().queries.overview(own) for own in names})
    )


@pages.get("/margin/<path:name>")
def margin(name: str) -> flask.Response:
    return _svg(progress_plots.least_margin_curve(site().queries.overview(name)))


@pages.get("/map/<path:name>")
def outcomes(name: str) -> flask.Response:
    x, y = (flask.request.args.get(axis) or None for axis in "xy")
    space = site().jobs.manifest(name).environment.input_space
    return _svg(progress_plots.outcome_map(site().queries.outcomes(name, x, y), space))


def _svg(picture: bytes) -> flask.Response:
    headers = {
        "Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'",
        # A page names the version of the campaign in the address.
        "Cache-Control": "private, max-age=3600" if "version" in flask.request.args else "no-store",
    }
    return flask.Response(picture, headers=headers, mimetype="image/svg+xml")

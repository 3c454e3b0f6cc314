"""The web application: its first page, who may use it, and errors as messages on a page."""

import hmac
import ipaddress
import logging
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

import flask
from flask import Flask, Response, request, session
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError, CSRFProtect
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from policyfuzz_services.dashboard import (
    campaign_pages,
    case_page,
    comparison_page,
    job_page,
    plots,
    uploads,
)
from policyfuzz_services.dashboard.site import (
    Site,
    current_site,
    is_job_of,
    live_summary,
    newest_first,
)
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import NotFoundError, PolicyfuzzError, SetupError, describe
from policyfuzz_services.reporting import notice_text, phrases, subject_text
from policyfuzz_services.reporting.page import template_options
from policyfuzz_services.reporting.tables import format_cell

_UPLOAD_BYTES = 2 * limits.MODEL_BYTES
_LOGIN_BYTES = 8_192
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_log = logging.getLogger(__name__)


def create_app(site: Site, authorization: str | None = None, is_tls: bool = False) -> Flask:
    """Returns the dashboard of a site as a Flask application.

    `authorization` is the value of the header that proves the token, if one is set.
    """
    app = Flask(__name__)
    app.extensions["policyfuzz"] = site
    app.config.update(MAX_CONTENT_LENGTH=_UPLOAD_BYTES)
    app.jinja_options = template_options(Path(__file__).with_name("templates"))
    app.jinja_env.filters.update(
        label=notice_text.notice_label,
        shown=format_cell,
        number=phrases.format_number,
        without_folders=job_page.without_folders,
    )
    app.jinja_env.globals.update(site=site, zip=zip, subject_text=subject_text, case_page=case_page)
    _restrict_access(app, authorization, is_tls)
    for module in (campaign_pages, case_page, comparison_page, job_page, plots, uploads):
        app.register_blueprint(module.pages)
    app.add_url_rule("/", "index", _index_page)
    app.add_url_rule("/health", "health", lambda: "ok")
    app.register_error_handler(Exception, _error_page)
    return app


def _index_page() -> str:
    """Renders the first page: all campaigns, the active ones first, and all jobs."""
    site = current_site()
    campaigns = [
        entry.replace(summary=live_summary(entry.summary)) if entry.summary else entry
        for entry in site.queries.listing()
    ]
    campaigns.sort(key=lambda c: (bool(c.summary and c.summary.active), c.created), reverse=True)
    created = {entry.id: entry.created for entry in campaigns}
    jobs = [
        (job, job.campaign in created and is_job_of(job, job.campaign, created[job.campaign]))
        for job in newest_first(site.jobs.summaries())
        if job.active or not job.id.startswith(case_page.RECORDING_PREFIX)
    ]
    return flask.render_template("list.html", campaigns=campaigns, jobs=jobs)


def _error_page(error: Exception) -> ResponseReturnValue:
    """Renders an exception as a page with its message and a fitting HTTP status."""
    status, message = 503, str(error)
    if isinstance(error, CSRFError):
        status, message = 400, "That form is not from this dashboard, or is too old; reload it."
    elif isinstance(error, RequestEntityTooLarge):
        status = 413
        message = f"An upload is at most {_UPLOAD_BYTES // limits.MIB:,} MiB, in 1,000 files."
    elif isinstance(error, HTTPException):
        status, message = error.code or 500, error.description or ""
    elif isinstance(error, SetupError):
        status = 404 if isinstance(error, NotFoundError) else 400
    elif not isinstance(error, PolicyfuzzError):
        _log.error("The page %r broke.", request.path, exc_info=error)
        status, message = 500, f"The dashboard broke with {describe(error)}; its log shows where."
    return flask.render_template("error.html", message=message, status=status), status


def _restrict_access(app: Flask, authorization: str | None, is_tls: bool) -> None:
    """Makes the application ask for the token, and keeps other sites from using a browser on it."""
    app.secret_key = secrets.token_bytes(32)
    app.config.update(
        SESSION_COOKIE_SAMESITE="Lax", SESSION_COOKIE_SECURE=is_tls, WTF_CSRF_TIME_LIMIT=None
    )
    app.before_request(_refuse_other_sites)
    if authorization:
        app.before_request(partial(_require_token, authorization))
    else:
        app.before_request(_refuse_other_hosts)
    CSRFProtect(app)
    app.after_request(_add_security_headers)


def _refuse_other_sites() -> None:
    """Refuses a request that another site makes unseen. Such a site may still link to a page."""
    if case_page.is_from_another_site() and request.headers.get("Sec-Fetch-Dest") != "document":
        flask.abort(403, "Another site may only link to the dashboard.")


def _refuse_other_hosts() -> None:
    """Refuses a request for any host name but localhost or an IP address.

    Another site could point its own name at this address, and then read the pages.
    """
    with suppress(ValueError):
        host = urlsplit(request.host_url).hostname or ""
        if host == "localhost" or ipaddress.ip_address(host):
            return
    flask.abort(
        403, "Without POLICYFUZZ_TOKEN, the dashboard answers only to localhost or an IP address."
    )


def _require_token(authorization: str) -> ResponseReturnValue | None:
    """Lets a request pass if it has proved the token, or else shows or takes the login form."""

    def proves_token(header: str) -> bool:
        """Returns whether an Authorization header holds the token, in constant time."""
        return hmac.compare_digest(header.encode(errors="replace"), authorization.encode())

    is_known = session.get("has_token") or proves_token(request.headers.get("Authorization", ""))
    if is_known or request.endpoint in ("static", "health"):
        return None
    request.max_content_length = _LOGIN_BYTES
    is_small = (request.content_length or 0) <= _LOGIN_BYTES
    token = request.form.get("token") if is_small else None
    if token is None or not proves_token(f"Bearer {token.strip()}"):
        return flask.render_template("login.html", is_wrong=token is not None), 401
    session["has_token"] = True
    query = request.query_string.decode("latin-1")
    return flask.redirect(f"{quote(request.path)}?{query}".removesuffix("?"), 303)


def _add_security_headers(response: Response) -> Response:
    """Adds each security header that the response does not set itself."""
    for name, value in _SECURITY_HEADERS.items():
        response.headers.setdefault(name, value)
    return response

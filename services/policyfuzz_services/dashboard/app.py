"""The web application: its pages, and errors as messages on a page."""

import logging
from pathlib import Path

import flask
from flask import Flask
from flask.typing import ResponseReturnValue
from flask_wtf.csrf import CSRFError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from policyfuzz_services.dashboard import (
    access,
    campaign_pages,
    case_page,
    comparison_page,
    job_pages,
    list_page,
    plots,
    submission,
)
from policyfuzz_services.dashboard.site import Site
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import NotFoundError, PolicyfuzzError, SetupError, describe
from policyfuzz_services.reporting import notice_text, phrases, subject_text
from policyfuzz_services.reporting.page import template_options
from policyfuzz_services.reporting.tables import format_cell

_UPLOAD_BYTES = 2 * limits.MODEL_BYTES
_log = logging.getLogger(__name__)


def create_app(site: Site, authorization: str | None = None, is_tls: bool = False) -> Flask:
    app = Flask(__name__)
    app.extensions["policyfuzz"] = site
    app.config.update(MAX_CONTENT_LENGTH=_UPLOAD_BYTES)
    app.jinja_options = template_options(Path(__file__).with_name("templates"))
    app.jinja_env.filters.update(
        label=notice_text.label,
        shown=format_cell,
        number=phrases.format_number,
        without_folders=job_pages.without_folders,
    )
    app.jinja_env.globals.update(site=site, zip=zip, subject_text=subject_text)
    access.guard(app, authorization, is_tls)
    for module in (
        list_page,
        campaign_pages,
        case_page,
        comparison_page,
        job_pages,
        plots,
        submission,
    ):
        app.register_blueprint(module.pages)
    app.add_url_rule("/health", "health", lambda: "ok")
    app.register_error_handler(Exception, _as_page)
    return app


def _as_page(error: Exception) -> ResponseReturnValue:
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
        _log.error("The page %r broke.", flask.request.path, exc_info=error)
        status, message = 500, f"The dashboard broke with {describe(error)}; its log shows where."
    return flask.render_template("error.html", message=message, status=status), status

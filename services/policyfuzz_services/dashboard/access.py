"""Who may use the dashboard: the token, and what keeps other sites from using a browser on it."""

import hmac
import ipaddress
import secrets
from contextlib import suppress
from urllib.parse import quote, urlsplit

import flask
from flask import Flask, Response, request, session
from flask.typing import ResponseReturnValue
from flask_wtf import CSRFProtect

_LOGIN_BYTES = 8_192
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def guard(app: Flask, authorization: str | None, is_tls: bool) -> None:
    """`authorization` is the header that proves the token, if one is set."""
    app.secret_key = secrets.token_bytes(32)
    app.config.update(
        SESSION_COOKIE_SAMESITE="Lax", SESSION_COOKIE_SECURE=is_tls, WTF_CSRF_TIME_LIMIT=None
    )
    app.before_request(_refuse_other_sites)
    app.before_request((lambda: _ask_for(authorization)) if authorization else _refuse_other_hosts)
    CSRFProtect(app)
    app.after_request(_with_headers)


def is_from_another_site() -> bool:
    return request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def _refuse_other_sites() -> None:
    """Another site may link to a page, but not load one unseen."""
    if is_from_another_site() and request.headers.get("Sec-Fetch-Dest") != "document":
        flask.abort(403, "Another site may only link to the dashboard.")


def _refuse_other_hosts() -> None:
    """Another site could point its own name at this address, and then read the pages."""
    with suppress(ValueError):
        host = urlsplit(request.host_url).hostname or ""
        if host == "localhost" or ipaddress.ip_address(host):
            return
    flask.abort(
        403, "Without POLICYFUZZ_TOKEN, the dashboard answers only to localhost or an IP address."
    )


def _ask_for(authorization: str) -> ResponseReturnValue | None:
    def proves(header: str) -> bool:
        return hmac.compare_digest(header.encode(errors="replace"), authorization.encode())

    is_known = session.get("has_token") or proves(request.headers.get("Authorization", ""))
    if is_known or request.endpoint in ("static", "health"):
        return None
    request.max_content_length = _LOGIN_BYTES
    is_small = (request.content_length or 0) <= _LOGIN_BYTES
    given = request.form.get("token") if is_small else None
    if given is None or not proves(f"Bearer {given.strip()}"):
        return flask.render_template("login.html", is_wrong=given is not None), 401
    session["has_token"] = True
    query = request.query_string.decode("latin-1")
    return flask.redirect(f"{quote(request.path)}?{query}".removesuffix("?"), 303)


def _with_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response

"""Files for the browser to save."""

import itertools
from collections.abc import Iterator

import flask
from werkzeug.utils import secure_filename


def attachment(parts: Iterator[bytes], name: str) -> flask.Response:
    # The first part is read now, so that a refusal is a page and not an empty file.
    first = next(parts, b"")
    response = flask.Response(itertools.chain([first], parts), mimetype="application/octet-stream")
    response.headers.set("Content-Disposition", "attachment", filename=secure_filename(name))
    return response

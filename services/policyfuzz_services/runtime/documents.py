"""Reads the JSON documents that policyfuzz stores, each of which names its `format`."""

import json
from pathlib import Path
from typing import TypeVar

from policyfuzz_services.domain.errors import NewerFormatError, SetupError, describe
from policyfuzz_services.domain.model import Model

ModelT = TypeVar("ModelT", bound=Model)


def read_document(file: Path, model: type[ModelT], remedy: str) -> ModelT:
    try:
        return parse_document(file.read_bytes(), model, str(file))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(file, error, remedy) from error


def parse_document(data: bytes, model: type[ModelT], name: str) -> ModelT:
    """The default of the model's `format` is the latest that this version reads."""
    document = json.loads(data)
    # First, since a later format may have keys that this one would take for damage.
    if document["format"] > model.model_fields["format"].default:
        raise NewerFormatError(f"{name} was written by a newer policyfuzz; upgrade to use it.")
    return model.model_validate(document)


def damaged(file: Path | str, error: Exception, remedy: str) -> SetupError:
    return SetupError(f"{file} is missing or damaged ({describe(error):.200}); {remedy}.")

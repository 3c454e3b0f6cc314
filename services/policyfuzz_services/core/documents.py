"""Reads the JSON files that policyfuzz stores, each of which names its `format`."""

import json
from pathlib import Path
from typing import TypeVar

from policyfuzz_services.core.errors import SetupError, describe
from policyfuzz_services.core.model import Model

ModelT = TypeVar("ModelT", bound=Model)


def read_document(file: Path, model: type[ModelT], remedy: str) -> ModelT:
    """The default of the model's `format` is the latest that this version reads."""
    try:
        document = json.loads(file.read_bytes())
        if document["format"] > model.model_fields["format"].default:
            raise SetupError(f"{file} was written by a newer policyfuzz; upgrade to use it.")
        return model.model_validate(document)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(file, error, remedy) from error


def damaged(file: Path, error: Exception, remedy: str) -> SetupError:
    return SetupError(f"{file} is missing or damaged ({describe(error):.200}); {remedy}.")

"""The token and the TLS files, which servers and clients alike take from the environment."""

import ipaddress
import os
import re
import ssl
from contextlib import suppress
from pathlib import Path

import grpc

from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.model import split_address

TOKEN = "POLICYFUZZ_TOKEN"
CERTIFICATE, KEY, AUTHORITY = "POLICYFUZZ_TLS_CERT", "POLICYFUZZ_TLS_KEY", "POLICYFUZZ_TLS_CA"


def authorization() -> str | None:
    """Returns the value of the header that proves the token, if one is set."""
    token = os.environ.get(TOKEN, "").strip()
    if not re.fullmatch(r"[!-~]{0,1024}", token):
        raise SetupError(f"{TOKEN} should be at most 1024 ASCII characters, without spaces.")
    return f"Bearer {token}" if token else None


def refuse_exposure(listen: str, allow_anonymous: bool) -> None:
    """Refuses to listen beyond this machine without a token, unless that is expressly allowed."""
    host, _ = split_address(listen)
    is_loopback = host == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    if not (is_loopback or authorization() or allow_anonymous):
        raise SetupError(
            f"Anyone who can reach {listen} could use this service; "
            f"set {TOKEN}, or pass --allow-anonymous."
        )


def server_credentials() -> grpc.ServerCredentials | None:
    """Returns the server's TLS credentials; None if no certificate is set."""
    if not (files := certificate_and_key()):
        return None
    certificate, key = (Path(file).read_bytes() for file in files)
    return grpc.ssl_server_credentials([(key, certificate)])


def certificate_and_key() -> tuple[str, str] | None:
    """Returns the paths of the server's TLS certificate and key, checked; None if unset."""
    certificate, key = os.environ.get(CERTIFICATE), os.environ.get(KEY)
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise SetupError(f"To serve TLS, set both {CERTIFICATE} and {KEY}.")
    try:
        # gRPC itself would only say that it cannot listen.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SetupError(
            f"{CERTIFICATE} and {KEY} should name PEM files of a certificate and its unencrypted "
            f"key ({describe(error)})."
        ) from error
    return certificate, key


def channel_credentials() -> grpc.ChannelCredentials | None:
    """Returns a client's TLS credentials; None if no certificate authority is set."""
    if not (authority := os.environ.get(AUTHORITY)):
        return None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(authority)
    except OSError as error:
        raise SetupError(
            f"{AUTHORITY} should name a PEM file of certificates ({describe(error)})."
        ) from error
    return grpc.ssl_channel_credentials(Path(authority).read_bytes())

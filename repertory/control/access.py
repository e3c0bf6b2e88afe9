"""Reads a run's token and TLS certificate from the environment and from files."""

import os
import re
import ssl
from pathlib import Path

from repertory.protos.proofs import new_token
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access

TOKEN_VARIABLE = "REPERTORY_TOKEN"


def given_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not re.fullmatch(r"[!-~]{1,512}", token):
        raise InputError(f"{TOKEN_VARIABLE} must be at most 512 ASCII characters, without spaces")
    return token or None


def required_token(purpose: str) -> str:
    if (token := given_token()) is None:
        raise InputError(f"{purpose} needs the token in {TOKEN_VARIABLE}")
    return token


def read_pem(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def server_access(
    token: str | None, certificate: str | None, key: str | None, tls: bool | None = None
) -> Access:
    """A server's credentials, from the paths of its PEM files. With no token, one is generated."""
    token = token or new_token()
    if certificate is None and key is None:
        return Access(token, tls=tls)
    if tls is False:
        raise InputError("TLS is turned off, so it cannot have a certificate or key")
    if certificate is None or key is None:
        raise InputError("TLS needs both a certificate and its key")
    access = Access(token, read_pem(certificate), read_pem(key))
    try:
        paths = Path(certificate).expanduser(), Path(key).expanduser()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(*paths, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"{certificate} and {key} are not a PEM certificate and its key: {error}"
        ) from None
    return access

"""Who may call a server: bearer tokens, and TLS."""

import hmac
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from sharded_tbe.errors import FileError, InvalidValueError
from sharded_tbe.server.refusals import ForbiddenError, UnauthorizedError

TOKEN_VARIABLE, ADMIN_TOKEN_VARIABLE = "SHARDED_TBE_TOKEN", "SHARDED_TBE_ADMIN_TOKEN"
_TOKEN = re.compile(rb"[!-~]{1,4096}")


@dataclass(frozen=True)
class Tokens:
    """The token of clients, and that of operators, who may also change the version."""

    client: bytes | None = field(default=None, repr=False)
    admin: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.admin is not None and self.admin == self.client:
            raise InvalidValueError(
                "the admin token is the clients' token, so every client could change the version"
            )

    def check_client(self, authorization: str) -> None:
        """`authorization` is the request's header of that name."""
        if self.client is not None and not _bears(authorization, self.client):
            raise UnauthorizedError("send the server's token as `Authorization: Bearer TOKEN`")

    def check_admin(self, authorization: str) -> None:
        # Being on the same host is not enough: so is a browser, or a proxy in front of the server.
        if self.admin is None:
            raise ForbiddenError(
                f"/admin is off. Start the server with --admin-token-file or {ADMIN_TOKEN_VARIABLE}"
            )
        if not _bears(authorization, self.admin):
            raise UnauthorizedError("send the admin token as `Authorization: Bearer TOKEN`")


def read_token(file: Path | None, variable: str) -> bytes | None:
    """The token in `file`, or else in an environment variable. An empty one is an error."""
    if file is not None:
        source, token = str(file), file.expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf")
    elif variable in os.environ:
        source, token = variable, os.fsencode(os.environ[variable])
    else:
        return None
    if not _TOKEN.fullmatch(token := token.strip()):
        raise InvalidValueError(
            f"{source} must hold one token: 1 to 4,096 ASCII characters without white space"
        )
    return token


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Without `key`, the certificate's file must hold the key too."""
    if certificate is None:
        if key is not None:
            raise InvalidValueError("--tls-key needs --tls-cert")
        return None

    def refuse_password() -> NoReturn:
        raise InvalidValueError(f"the key in {key or certificate} is encrypted; decrypt it first")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        raise FileError(
            f"cannot use {certificate} and {key or certificate} as a PEM certificate and its key: "
            f"{error}"
        ) from None
    return context


def _bears(authorization: str, token: bytes) -> bool:
    scheme, _, given = authorization.partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), token)
    return scheme.lower() == "bearer" and given.isascii() and matches

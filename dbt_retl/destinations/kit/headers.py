"""Settings that go into an HTTP header, which takes only printable ASCII."""

from typing import Annotated

from pydantic import AfterValidator, SecretStr

from dbt_retl.destinations.kit.auth import plain
from dbt_retl.validation import Secret


def fits_header(text: str) -> bool:
    return text.isascii() and text.isprintable()


def check_header(text: str, subject: str = "it goes in a header, but") -> None:
    """For a validator. The message leaves the text out, which can be a secret."""
    if not fits_header(text):
        raise ValueError(
            f"{subject} holds a line break or a non-ASCII character, such as a pasted non-breaking space. "
            "Type it again."
        )


def _sendable(secret: SecretStr) -> SecretStr:
    check_header(plain(secret))
    return secret


HeaderSecret = Annotated[Secret, AfterValidator(_sendable)]
"""A token or key that is sent as it is, and not in Base64."""

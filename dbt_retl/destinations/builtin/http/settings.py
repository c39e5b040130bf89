"""What retl.yml says of an API: its address, and how to sign in."""

import base64
import hmac
import time
from typing import Annotated, Literal, Self
from urllib.parse import quote_plus, urlsplit

import httpx
from pydantic import AfterValidator, Field, SecretStr, model_validator

from dbt_retl import redaction
from dbt_retl.destinations.contract import Settings
from dbt_retl.destinations.kit import Keyword
from dbt_retl.destinations.kit.auth import Fetch, basic_credentials, bearer, header, oauth, plain
from dbt_retl.destinations.kit.headers import HeaderSecret, check_header
from dbt_retl.validation import Secret, SecretUrl, Strict

HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]

# For each type of auth: the keys that it needs, and those that it may have.
_AUTH_KEYS = {
    "bearer": ({"token"}, set()),
    "basic": ({"username"}, {"password"}),
    "oauth": ({"token_url", "client_id", "client_secret"}, {"scope", "audience", "client_auth"}),
}


class Auth(Strict):
    type: Keyword[Literal["bearer", "basic", "oauth"]]
    """`oauth` is the client credentials grant."""
    token: HeaderSecret = SecretStr("")
    """For `bearer`."""
    username: Secret = SecretStr("")
    """For `basic`. Many APIs take their key here."""
    password: Secret = SecretStr("")
    """For `basic`."""
    token_url: SecretUrl = SecretStr("")
    """For `oauth`: where tokens come from."""
    client_id: str = ""
    """For `oauth`."""
    client_secret: Secret = SecretStr("")
    """For `oauth`."""
    scope: str = ""
    """For `oauth`: scopes, with spaces between."""
    audience: str = ""
    """For `oauth`, where the provider asks for one."""
    client_auth: Keyword[Literal["basic", "body"]] = "basic"
    """For `oauth`: whether the client's ID and secret go in a Basic header or in the form."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needed, optional = _AUTH_KEYS[self.type]
        if empty := sorted(key for key in needed if not plain(getattr(self, key))):
            raise ValueError(f"type '{self.type}' needs {', '.join(empty)}. Give each a value.")
        if stray := sorted(self.model_fields_set - needed - optional - {"type"}):
            raise ValueError(f"type '{self.type}' does not take {', '.join(stray)}. Remove it.")
        return self

    def fixed(self) -> httpx.Auth:
        if self.type == "bearer":
            return bearer(self.token)
        # Not trimmed, as a password may start or end with a space.
        user, password = self.username.get_secret_value(), self.password.get_secret_value()
        return header("authorization", basic_credentials(user, password))

    def grant(self) -> Fetch:
        form = {"grant_type": "client_credentials", "scope": self.scope, "audience": self.audience}
        secret, headers = self.client_secret.get_secret_value(), {}
        if self.client_auth == "body":
            form |= {"client_id": self.client_id, "client_secret": secret}
        else:
            # https://www.rfc-editor.org/rfc/rfc6749#section-2.3.1
            headers["authorization"] = basic_credentials(quote_plus(self.client_id), quote_plus(secret))
        return oauth(self.token_url, {name: value for name, value in form.items() if value}, headers=headers)


def _prefix(text: str) -> str:
    check_header(text)
    # A header's value cannot start with a space.
    return text.lstrip()


class Signing(Strict):
    secret: Secret = Field(min_length=1)
    """The HMAC key."""
    header: HeaderName = "X-Signature"
    """The header that carries the signature."""
    algorithm: Keyword[Literal["sha256", "sha512", "sha1"]] = "sha256"
    """The hash function."""
    encoding: Keyword[Literal["hex", "base64"]] = "hex"
    """How the signature is written."""
    prefix: Annotated[str, AfterValidator(_prefix)] = ""
    """Goes before the signature, such as `sha256=`."""
    timestamp_header: HeaderName | None = None
    """Carries the Unix time. The signed text is then the time, a dot and the body."""

    def headers(self, body: bytes) -> dict[str, str]:
        headers = {}
        if self.timestamp_header:
            now = headers[self.timestamp_header] = str(int(time.time()))
            body = f"{now}.".encode() + body
        digest = hmac.digest(self.secret.get_secret_value().encode(), body, self.algorithm)
        signature = digest.hex() if self.encoding == "hex" else base64.b64encode(digest).decode()
        return {**headers, self.header: self.prefix + signature}


class HttpSettings(Settings):
    base_url: SecretUrl
    """Where the API lives. A sync's `object`, or a request's `path`, is added to it."""
    headers: dict[HeaderName, Secret] = Field(default_factory=dict)
    """Sent with every request. Their values are treated as secrets."""
    auth: Auth | None = None
    """A bearer token, a user name and password, or OAuth client credentials."""
    signing: Signing | None = None
    """Signs each request's body with an HMAC."""
    idempotency_header: HeaderName | None = None
    """A header, such as `Idempotency-Key`, whose value is the same when a request is repeated."""
    folds_case: bool = False
    """Whether the API takes match values that differ only in letter case for one record."""

    @model_validator(mode="after")
    def _credentials(self) -> Self:
        url = urlsplit(self.base_url.get_secret_value())
        ways = [bool(self.auth), "authorization" in map(str.lower, self.headers), "@" in url.netloc]
        if sum(ways) > 1:
            raise ValueError("keep one of `auth`, an Authorization header and a user name in `base_url`.")
        if "@" in url.netloc:
            # httpx makes this header itself. Making it here marks its Base64 as a secret.
            basic_credentials(url.username or "", url.password or "")
        for name, secret in self.headers.items():
            check_header(plain(secret), f"the header {name}")
            # An API that echoes a token leaves out the scheme before it.
            redaction.register(plain(secret).partition(" ")[2])
        return self

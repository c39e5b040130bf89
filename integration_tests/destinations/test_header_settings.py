"""A setting that goes into a header is refused as retl.yml is read, which is all that `check --offline` does."""

import pytest

from dbt_retl.destinations import destination_class
from dbt_retl.errors import ConfigError
from dbt_retl.validation import validate

URL = {"base_url": "https://api.example.com"}
SETTINGS = {
    ("http", "auth.token"): lambda text: URL | {"auth": {"type": "bearer", "token": text}},
    ("http", "signing.prefix"): lambda text: URL | {"signing": {"secret": "s", "prefix": text}},
    ("airtable", "token"): lambda text: {"token": text, "base_id": "app1"},
    ("braze", "api_key"): lambda text: URL | {"api_key": text},
    ("customer_io", "app_api_key"): lambda text: {"site_id": "s", "api_key": "k", "app_api_key": text},
    ("hubspot", "token"): lambda text: {"token": text},
    ("intercom", "access_token"): lambda text: {"access_token": text},
    ("iterable", "api_key"): lambda text: {"api_key": text, "project_type": "email"},
    ("klaviyo", "api_key"): lambda text: {"api_key": text},
    ("meta_ads", "access_token"): lambda text: {"access_token": text},
    ("slack", "token"): lambda text: {"token": text},
}


def read(type, setting, text):
    return validate(destination_class(type).settings_model, SETTINGS[type, setting](text), "retl.yml")


@pytest.mark.parametrize("character", ["\u200b", "\u00a0", "é", "\n"])
@pytest.mark.parametrize(("type", "setting"), SETTINGS)
def test_a_character_that_no_header_takes_is_refused_without_showing_the_value(type, setting, character):
    with pytest.raises(ConfigError) as refusal:
        read(type, setting, f"Xk3abc{character}Zq9efg")
    message = str(refusal.value)
    assert message.startswith(f"retl.yml: {setting}: ")
    assert "a line break or a non-ASCII character" in message and "Type it again" in message
    assert "Xk3abc" not in message and "Zq9efg" not in message


@pytest.mark.parametrize(("type", "setting"), [each for each in SETTINGS if each[1] != "signing.prefix"])
def test_white_space_around_a_pasted_secret_is_allowed(type, setting):
    read(type, setting, "\u00a0Xk3abcZq9efg\n")


def test_a_signature_prefix_can_end_with_a_space_but_not_start_with_one():
    signing = read("http", "signing.prefix", " HMAC ").signing
    assert signing.headers(b"")["X-Signature"].startswith("HMAC ")

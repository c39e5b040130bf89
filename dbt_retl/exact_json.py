"""JSON that keeps every digit: fractions are `Decimal`, never `float`.

`loads` and `dumps` take any text. `decode` and `encode` are for what goes into a request: they raise `ValueError` for
half a surrogate pair, which UTF-8 cannot hold. `encode` is also many times as fast as `dumps`.
"""

from decimal import Decimal
from typing import Any

import msgspec
import simplejson

NESTED = (dict, list)

_decoder = simplejson.JSONDecoder(parse_float=Decimal)
_encoder = simplejson.JSONEncoder(use_decimal=True, ensure_ascii=False, separators=(",", ":"))

decode = msgspec.json.Decoder(float_hook=Decimal).decode
encode = msgspec.json.Encoder(decimal_format="number").encode


def loads(text: str | bytes) -> Any:
    try:
        return decode(text)
    except ValueError:
        # The slower reader also takes half a surrogate pair and a byte order mark.
        return _decoder.decode(text if isinstance(text, str) else text.decode())


def dumps(value: Any) -> str:
    return _encoder.encode(value)


def as_text(value: Any) -> str:
    """A value as plain text: strings bare, numbers with no exponent, the rest as JSON."""
    if isinstance(value, str):
        return value
    if type(value) is int:
        return str(value)
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, bool):
        return "true" if value else "false"
    try:
        return encode(value).decode() if isinstance(value, NESTED) else dumps(value)
    except (ValueError, TypeError):
        return dumps(value)

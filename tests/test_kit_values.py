"""Converting values for a destination, and telling its spelling of a value from another value."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import get_args

import pytest

from dbt_retl import exact_json
from dbt_retl.destinations.builtin.braze.values import EXPORTED, IDS, Custom
from dbt_retl.destinations.builtin.hubspot.values import Property
from dbt_retl.destinations.builtin.salesforce.fields import Field
from dbt_retl.destinations.comparing import same_value, utc_text
from dbt_retl.destinations.contract import Kind
from dbt_retl.destinations.kit import PHONE, EventTime, Invalid, Unchanged, Values
from dbt_retl.destinations.kit.values import unchanged_by

MOMENT = "2031-03-09T02:30:00.123456Z"


@pytest.mark.parametrize(
    ("kind", "sent", "same", "other"),
    [
        ("number", Decimal("1.5"), ["1.50", 1.5], ["1.51", None, True, "NaN"]),
        ("integer", 2**53 + 1, [str(2**53 + 1)], [2**53, float(2**53)]),
        ("integer", 0, ["0", Decimal("0.0")], [None, "", False]),
        ("boolean", False, ["false", "FALSE", 0], [None, "", True, "no idea"]),
        ("text", "Ann@Example.com ", ["ann@example.com"], ["anne@example.com"]),
        ("text", "Pro", ["Pro"], ["pro", "Pro "]),
        ("text", "007", ["007"], [7, "7"]),
        ("text", None, ["", None], [0, False, "null"]),
        ("date", "2031-03-09", [date(2031, 3, 9), "2031-03-09T00:00:00Z", 1930780800000], ["2031-03-09T01:00:00Z"]),
        (
            "instant",
            MOMENT,
            ["2031-03-09T03:30:00.123+01:00", 1930789800, "1930789800123", datetime(2031, 3, 9, 2, 30, tzinfo=UTC)],
            ["2031-03-09T02:30:00.124Z", "2031-03-09", 10**40, "soon"],
        ),
        ("binary", "AP8Qww==", [b"\x00\xff\x10\xc3"], ["ap8qww==", b"AP8Qww=="]),
        ("json", {"a": [1, True]}, ['{"a": [1.0, true]}'], [{"a": [1, 1]}, {"a": [True, 1]}, {}, "{"]),
        ("unknown", 5, ["5"], ["five"]),
    ],
)
def test_same_value(kind, sent, same, other):
    assert [found for found in (*same, *other) if same_value(kind, sent, found)] == same


@pytest.mark.parametrize(
    ("values", "kind", "value", "sent"),
    [
        (Values(instant="milliseconds"), "instant", MOMENT, 1930789800123),
        (Values(instant="seconds"), "timestamp", "1969-12-31T23:59:59.5", -1),
        (Values(instant="%Y-%m-%d %H:%M:%S +00:00"), "instant", MOMENT, "2031-03-09 02:30:00 +00:00"),
        (Values(kind="date", date="%m/%d"), "text", "2031-03-09", "03/09"),
        (Values(as_text=True), "number", Decimal("1E+3"), "1000"),
        (Values(as_text=True, null=""), "boolean", None, ""),
        (Values(max_depth=1, max_items=2), "json", [1, None], [1, None]),
        (Values(kind="boolean"), "text", "false", False),
        (Values(kind="number"), "text", "1.50", Decimal("1.50")),
        (Values(form=PHONE), "text", "", None),
        (EventTime(instant="seconds"), "instant", MOMENT, 1930789800),
    ],
)
def test_a_converted_value_is_the_same_value_and_can_be_sent_back(values, kind, value, sent):
    assert values.convert(value, kind) == sent == values.convert(sent, kind)
    assert values.same(value, sent, kind)


@pytest.mark.parametrize(
    ("values", "kind", "value", "reason"),
    [
        (Values(max_bytes=3), "json", {"a": ["éé"]}, "takes 4 bytes"),
        (Values(max_depth=0), "json", [], "a list or an object"),
        (Values(max_depth=1), "json", [[1]], "more than 1 levels"),
        (Values(max_items=1), "json", [1, 2], "2 items"),
        (Values(max_integer=2**53), "integer", -(2**53) - 1, "Send it as text"),
        (Values(choices=("free",)), "text", "pro", "not one of free"),
        (Values(kind="integer"), "number", Decimal("1.5"), "fraction"),
        (Values(kind="number"), "text", "NaN", "not a number"),
        (Values(kind="boolean"), "text", "yes", "neither true nor false"),
        (Values(), "instant", "infinity", "no time"),
        (Values(form=PHONE), "text", "415 555 0123", "E.164"),
        (Values(max_keys=1), "json", [1, {"a": 1, "b": 2}], "2 keys"),
        (Values(max_json=4), "json", [1, 2], "takes 5 bytes"),
        (EventTime(), "instant", None, "must be a timestamp"),
        (EventTime(instant="seconds"), "integer", 1930789800123, "epoch seconds"),
        (EventTime(instant="milliseconds"), "integer", 1930789800, "epoch milliseconds"),
        (EventTime(earliest=datetime(1991, 1, 1, tzinfo=UTC)), "date", "1990-12-31", "before 1991-01-01"),
        (EventTime(max_age=timedelta(days=7)), "date", "2020-01-01", "last 7 days"),
        (EventTime(max_ahead=timedelta(0)), "date", "2999-01-01", "future"),
    ],
)
def test_invalid_values(values, kind, value, reason):
    with pytest.raises(Invalid, match=reason):
        values.convert(value, kind)


def test_only_a_destination_that_omits_empty_values_may_lose_false():
    assert [Values(omits_empty=omits).same(False, None, "boolean") for omits in (True, False)] == [True, False]
    assert not Values(omits_empty=True).same(0, None, "integer")


RULES = [
    Values(),
    Values(max_text=3, null=""),
    Values(max_bytes=12, max_integer=9),
    Values(as_text=True, instant="seconds", date="%d"),
    Values(form=PHONE),
    Values(choices=("a", 1)),
    *(Values(kind=kind, instant="seconds") for kind in get_args(Kind)),
    *(Custom(), *EXPORTED.values(), *IDS.values()),
    *(Property(kind=kind) for kind in get_args(Kind)),
    *(Property(name="email"), Property(name="hs_object_id"), Property(field_type="checkbox")),
    *(Field({"name": "A__c", "type": type}) for type in ("id", "string", "int", "boolean", "date", "multipicklist")),
    Field({"name": "DoNotCall", "type": "boolean"}),
]
TEXTS = ["a", " A ", ";a", "true", "01", "🌍" * 4, "a" * 256, "🌍" * 250, "2031-03-09", "2031-03-09T02:30:00", MOMENT]


@pytest.mark.parametrize("kind", get_args(Kind))
def test_a_value_that_is_spared_converting_would_have_come_out_as_it_is(kind):
    spared = 0
    for values in RULES:
        types, longest_text = unchanged_by(values, kind)
        for value in (None, True, False, 0, 10**50, Decimal("1.50"), *TEXTS):
            if type(value) in types or (isinstance(value, str) and len(value) <= longest_text):
                assert repr(values.convert(value, kind)) == repr(value), values
                spared += 1
    assert spared


def test_no_value_is_spared_the_rules_of_a_class_that_overrides_only_convert():
    class Shouting:
        def convert(self, value, kind):
            return str(value).upper()

    class Mixed(Shouting, Values):
        pass

    class Derived(Custom):
        convert = Shouting.convert

    assert unchanged_by(Mixed(), "text") == unchanged_by(Derived(), "text") == Unchanged()
    assert unchanged_by(Custom(), "text").longest_text == 255


@pytest.mark.parametrize("values", [Custom(), Values(max_json=99, withheld=(None,)), Values(max_bytes=1)])
def test_a_value_with_half_a_surrogate_pair_differs_from_the_record(values):
    assert not values.same(["\ud83d"], ["a"], "json")
    assert not values.withholds(["\ud83d"], "json")


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        (MOMENT, "2031-03-09T02:30:00.123Z"),
        ("2031-03-09T02:30:00.999999+0000", "2031-03-09T02:30:00.999Z"),
        ("2031-03-09T00:30:00.123+01:00", "2031-03-08T23:30:00.123Z"),
        ("2031-03-09T02:30:00.1Z", "2031-03-09T02:30:00.100Z"),
        ("2031-03-09", "2031-03-09T00:00:00.000Z"),
        ("2031-W10-7", "2031-03-09T00:00:00.000Z"),
    ],
)
def test_utc_text(text, utc):
    assert utc_text(text) == utc


@pytest.mark.parametrize("text", ["2031-02-30", "2031-02-30T02:30:00.123Z"])
def test_a_day_that_does_not_exist_has_no_utc_text(text):
    with pytest.raises(ValueError, match="day"):
        utc_text(text)


def test_json_keeps_every_digit_and_half_a_surrogate_pair():
    for item in ("é", "\ud83d"):
        text = f'["{item}",1.50,{10**30}]'
        assert exact_json.loads(text) == exact_json.loads(f"\ufeff{text}") == [item, Decimal("1.50"), 10**30]
        assert exact_json.as_text(exact_json.loads(text)) == text
    with pytest.raises(ValueError, match="Expecting value"):
        exact_json.loads("[NaN]")

"""Describe an API's resources and endpoints, and the kit does the rest. See docs/writing-a-destination.md."""

from httpx import Auth

from dbt_retl.destinations.api import Reply, judge_status
from dbt_retl.destinations.changes import BatchRefused, Fatal, Outcome, Throttled, Unauthorized, Unavailable
from dbt_retl.destinations.contract import FieldInfo, Kind, Limits, Options, Record, Settings
from dbt_retl.destinations.kit.auth import basic, bearer, header, oauth, plain
from dbt_retl.destinations.kit.client import Client, UnexpectedReply
from dbt_retl.destinations.kit.destination import ResourceDestination
from dbt_retl.destinations.kit.headers import HeaderSecret
from dbt_retl.destinations.kit.jobs import Job, JobExpired
from dbt_retl.destinations.kit.limits import Limit, limit
from dbt_retl.destinations.kit.resource import Key, Resource, Written
from dbt_retl.destinations.kit.rows import Row, all_succeeded, by_position
from dbt_retl.destinations.kit.settings import Keyword
from dbt_retl.destinations.kit.values import EMAIL, PHONE, EventTime, Form, Invalid, Unchanged, Values
from dbt_retl.validation import Secret, SecretUrl

__all__ = [
    "EMAIL", "PHONE", "Auth", "BatchRefused", "Client", "EventTime", "Fatal", "FieldInfo", "Form", "HeaderSecret",
    "Invalid", "Job", "JobExpired", "Key", "Keyword", "Kind", "Limit", "Limits", "Options", "Outcome", "Record",
    "Reply", "Resource", "ResourceDestination", "Row", "Secret", "SecretUrl", "Settings", "Throttled", "Unauthorized",
    "Unavailable", "Unchanged", "UnexpectedReply", "Values", "Written", "all_succeeded", "basic", "bearer",
    "by_position", "header", "judge_status", "limit", "oauth", "plain",
]  # fmt: skip

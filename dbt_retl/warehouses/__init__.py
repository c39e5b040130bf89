"""The connection, lock and dialect of each warehouse, in one small module each."""

from importlib import import_module

from dbt_retl.errors import ConfigError
from dbt_retl.project.profile import Profile
from dbt_retl.warehouses.base import Warehouse

SUPPORTED = ("postgres", "duckdb", "snowflake", "bigquery", "trino", "redshift", "databricks")


def connect(profile: Profile) -> Warehouse:
    kind = profile.warehouse_type
    if kind not in SUPPORTED:
        raise ConfigError(
            f"{profile.where}: the warehouse type '{kind}' is not supported. Use one of: {', '.join(SUPPORTED)}."
        )
    try:
        module = import_module(f"{__name__}.{kind}")
    except ImportError as error:
        raise ConfigError(
            f"{profile.where}: the {kind} adapter is not installed here ({error}). Install dbt-{kind} beside "
            f"the runner, or the runner with its `{kind}` extra."
        ) from None
    warehouse: Warehouse = module.connect(profile, profile.credentials())
    return warehouse

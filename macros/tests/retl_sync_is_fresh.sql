{# Fails unless a run got through all of its plan, and succeeded, in the last `max_age_hours`. #}
{% test retl_sync_is_fresh(model, sync, max_age_hours=24) %}
    {{ config(tags=['retl_audit']) }}
    {% set name = dbt_retl.audited_sync(sync) %}
    {% if not modules.re.search('^[0-9.]*[1-9][0-9.]*(e-?[0-9]+)?$', max_age_hours | string) %}
        {% do dbt_retl.fail("max_age_hours is '" ~ max_age_hours ~ "'. Write a number above 0.") %}
    {% endif %}
    {# Worked out here, as no two warehouses subtract from an instant alike. #}
    {% set cutoff = modules.datetime.datetime.now(modules.pytz.utc) - modules.datetime.timedelta(seconds=(max_age_hours | float * 3600) | int) %}
    {# dbt 2 writes nine digits of a second. #}
    {% set cutoff = cutoff.strftime('%Y-%m-%d %H:%M:%S.%f')[:26] %}
    {# While it parses a test, dbt hides the macros that `dispatch` looks for. #}
    {% if execute %}
    select cast({{ name }} as {{ dbt_retl.dialect().text }}) as sync_name, last_succeeded_at
    from (
        select max(finished_at) as last_succeeded_at from {{ dbt_retl.stored('latest_runs') }}
        where sync_name = {{ name }} and status = 'succeeded' and pending <= rejected + invalid + skipped + parked + coalesce(awaiting, 0)
    ) as newest
    where last_succeeded_at is null or last_succeeded_at < cast('{{ cutoff }}+00:00' as {{ dbt_retl.dialect().instant }})
    {% endif %}
{% endtest %}

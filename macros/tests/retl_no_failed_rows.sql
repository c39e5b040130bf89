{# One failure for each record that stands rejected or invalid, and one if the sync has never sent a plan. #}
{% test retl_no_failed_rows(model, sync) %}
    {{ config(tags=['retl_audit']) }}
    {# While it parses a test, dbt hides the macros that `dispatch` looks for. #}
    {% if execute %}
    {% set name, null = dbt_retl.audited_sync(sync), dbt_retl.null_of('text') %}
    select sync_name, primary_key, status, error
    from ({{ dbt_retl.audit_sql('retl_records') }}) as records
    where sync_name = {{ name }} and status in ('rejected', 'invalid')
    union all
    select {{ name }}, {{ null }}, {{ null }}, 'the sync has never run'
    from (select count(*) as runs from {{ dbt_retl.stored('latest_runs') }} where sync_name = {{ name }} and claimed) as counted
    where runs = 0
    {% endif %}
{% endtest %}

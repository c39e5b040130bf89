{# A private table or view, beside the audit models. Its name is unquoted, so it takes each warehouse's case. #}
{% macro stored(name) %}
    {{ return(dbt_retl.store_schema() ~ '._retl_' ~ name) }}
{% endmacro %}

{% macro store_schema() %}
    {{ return(graph['nodes']['model.dbt_retl.retl_runs']['relation_name'].rsplit('.', 1)[0] if execute else '') }}
{% endmacro %}

{# Most texts read the same in every warehouse, and a build quotes thousands, so those are spared the dispatch. #}
{% macro quoted(value) -%}
    {%- if value is none or value is boolean or value is number -%}
        {{ 'null' if value is none else value | string | lower }}
    {%- elif value is string and "'" not in value and '\\' not in value and '\n' not in value and '\r' not in value and '$' not in value -%}
        '{{ value }}'
    {%- else -%}
        {{ dbt_retl.dispatch('text_literal')(value | string) }}
    {%- endif -%}
{%- endmacro %}

{% macro among(column, values) -%}
    {{ column }} in ({% for value in values %}{{ dbt_retl.quoted(value) ~ (', ' if not loop.last else '') }}{% else %}''{% endfor %})
{%- endmacro %}

{% macro null_of(kind) %}cast(null as {{ dbt_retl.dialect()[kind] }}){% endmacro %}

{# Rows as dicts with lower-case keys. A `large` query reads a model or a sync's records. #}
{% macro fetch(sql, large=false) %}
    {% set tuning = dbt_retl.dialect().tuning if large else '' %}
    {% set table = adapter.execute(('begin; ' ~ tuning if tuning else '') ~ sql, fetch=true)[1] %}
    {% do adapter.execute('commit') if tuning else none %}
    {% set names, rows = table.column_names | map('lower') | list, [] %}
    {% for row in table.rows %}
        {% do rows.append(dict(zip(names, row | list))) %}
    {% endfor %}
    {{ return(rows) }}
{% endmacro %}

{# The rows of a private view that has one for each sync. #}
{% macro by_sync(view, schema=none) %}
    {% set rows = dbt_retl.fetch('select * from ' ~ (schema or dbt_retl.store_schema()) ~ '._retl_' ~ view) %}
    {{ return(dict(zip(rows | map(attribute='sync_name') | list, rows))) }}
{% endmacro %}

{# The first row of each group of `source`, by `order`. #}
{% macro newest(source, group, order) -%}
    (select * from (select t.*, row_number() over (partition by {{ group }} order by {{ order }}) as age from {{ source }} as t) as ranked where age = 1)
{%- endmacro %}

{#
    Whether `action(argument)` raises no error. Jinja has no `try`. But in dbt 1 the test `is sequence` asks a loop for its
    length, which runs the loop's condition on the items to come, and it answers false if that raises. dbt 2 simply runs it.
#}
{% macro succeeds(action, argument) %}
    {% set done = [] %}
    {% for step in (1, 2) if step == 1 or done.append(action(argument)) %}
        {% do loop is sequence %}
    {% endfor %}
    {{ return(done | length > 0) }}
{% endmacro %}

{# For a warehouse that refuses a write which meets another. Jinja cannot tell that error from others, so each is tried again. #}
{% macro despite_collisions(action, argument) %}
    {% for _ in range(5 if dbt_version.startswith('1.') else 0) %}
        {% if dbt_retl.succeeds(action, argument) %}
            {{ return(none) }}
        {% endif %}
    {% endfor %}
    {% do action(argument) %}
{% endmacro %}

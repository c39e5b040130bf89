{# Stores each diff, and only then the plans: a plan's row says that its changes are whole. #}
{% macro freeze(jobs, gates, plans) %}
    {% for job in jobs %}
        {% do job.update(failed=not dbt_retl.succeeds(dbt_retl.dispatch('store_diff'), job)) %}
    {% endfor %}
    {% set counts = dbt_retl.fetch(dbt_retl.counts_sql(jobs | map(attribute='plan') | list)) if jobs else [] %}
    {% for job in jobs %}
        {% set plan, rows = job.plan, counts | selectattr('plan_id', 'eq', job.plan.plan_id) | list %}
        {% set notes = dict(zip(rows | map(attribute='op') | list, rows | map(attribute='note') | list)) %}
        {% if job.failed or 'error' in notes %}
            {% do plan.update(blocked_by='reading', blocked='reading the model ' ~ job.model ~ ' failed'
                ~ (': ' ~ notes.error if notes.error else ", and dbt's log file says why") ~ '. Mend that and build it again.') %}
        {% else %}
            {% for count, ops in dbt_retl.counted_ops().items() %}
                {% do plan.update({count: rows | selectattr('op', 'in', ops) | map(attribute='changes') | map('int') | sum}) %}
            {% endfor %}
            {% for fact in ('last_seq', 'widest', 'renames') %}
                {% do plan.update({'changes' if fact == 'last_seq' else fact: (rows | map(attribute=fact) | map('int') | list + [0]) | max}) %}
            {% endfor %}
            {% set reason = gates[job.name].reason if job.name in gates else none %}
            {% set holds = dbt_retl.brakes(job) %}
            {% do plan.update(held_by=tojson(holds | list) if holds else none, held=(holds.values() | list)[:6] | join(' Also, ') if holds else none) %}
            {% do plan.update(has_new_fields=job.state and job.state.field_kinds and set(fromjson(plan.field_kinds) | list).difference(fromjson(job.state.field_kinds) | list)) %}
            {% do plan.update(cursor_value=notes.get('cursor'), blocked=reason, blocked_by='gate' if reason else none) %}
        {% endif %}
        {% do plans.append(plan) %}
    {% endfor %}
    {% do dbt_retl.record_plans(plans) %}
    {% for plan in plans %}
        {% do dbt_retl.announce(plan) %}
    {% endfor %}
{% endmacro %}

{% macro counted_ops() %}
    {{ return({'inserts': ['insert'], 'updates': ['update'], 'deletes': ['delete', 'clear', 'drop'], 'invalid': ['invalid']}) }}
{% endmacro %}

{% macro counts_sql(plans) %}
    select
        plan_id, op, count(*) as changes, max(seq) as last_seq, max(case when seq = 0 then error end) as note,
        count(case when op = 'update' then old_keys end) as renames,
        max(coalesce({{ dbt_retl.snippet('bytes', 'fields') }}, 0) + coalesce({{ dbt_retl.snippet('bytes', 'previous_fields') }}, 0)) as widest
    from {{ dbt_retl.stored('plan_changes') }}
    where {{ dbt_retl.among('plan_id', plans | map(attribute='plan_id') | list) }}
    group by plan_id, op
{% endmacro %}

{# A row numbered 0 brings a fact out of the statement that read the model: its highest `cursor`, or its `error`. #}
{% macro insert_note_sql(job, op, value) -%}
    insert into {{ dbt_retl.stored('plan_changes') }} (state_id, plan_id, seq, op, error)
    select {{ dbt_retl.quoted(job.plan.state_id) }}, {{ dbt_retl.quoted(job.plan.plan_id) }}, 0, '{{ op }}', {{ value }}
{%- endmacro %}

{# It goes before the diff, so that a row which arrives in between is compared again next time. #}
{% macro insert_cursor_sql(job) %}
    {{ return(dbt_retl.insert_note_sql(job, 'cursor', dbt_retl.highest_cursor(job)) ~ ';' if job.mapping.cursor else '') }}
{% endmacro %}

{% macro highest_cursor(job) %}{{ dbt_retl.text_of(dict(job.mapping.cursor, sql='max(' ~ job.mapping.cursor.sql ~ ')')) }} from {{ dbt_retl.cursor_rows(job) }}{% endmacro %}

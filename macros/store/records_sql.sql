{#
    What each sync believes of its records: the newest attempt that is not merged yet, or else the merged record.
    A first load is read where it lies, so that its payload is written once. With `state` it is of that sync alone, for
    the diff. Then all that an open run has not confirmed is in doubt, as the runner may send it at any moment.
    `newest` is from `newest_attempts_sql`, or none where the sync has no such attempts.
#}
{% macro records_sql(state, newest) %}
    {% set columns, states = dbt_retl.tables('merged_records').merged_records.columns | join(', '), dbt_retl.version_bounds(state) %}
    {% set is_first_load = state and (state.first_load_through or 0) > (state.merged_through or 0) %}
    {% set older %}
        {% if not state or is_first_load %}
        select {{ columns }} from ({{ dbt_retl.confirmed_sql(dbt_retl.unmerged_outcomes_sql(state, true), [state.first_plan_id] if state else none) }}) as a where not gone
        {% endif %}
        {{ '' if state else 'union all' }}
        {% if not is_first_load %}
        select s.{{ columns.replace(', ', ', s.') }} from {{ dbt_retl.stored('merged_records') }} as s inner join {{ states }} as y on y.state_id = s.state_id
        where s.version > y.starts_after and s.version <= y.merged_through{{ ' and s.state_id = ' ~ dbt_retl.quoted(state.state_id) if state else '' }}
        {% endif %}
    {% endset %}
    {% set resent = 'r.version <= y.resend_through' %}
    {# Inlined, its joins could be put off, and Postgres would work the records out again for each event of the sync. #}
    {{ '' if state else 'with bounds as ' ~ dbt_retl.version_bounds_sql(none) }}
    select
        r.state_id, r.record_key, r.primary_key, r.match_value, r.fields, r.op, r.present, r.run_id, r.updated_at, r.version, r.written_version,
        r.change_id, r.attempt_digest, r.tried_at, r.error, r.destination_id, r.receipt,
        case when r.present and {{ resent }} then 'in_doubt' else r.status end as status,
        r.in_doubt or (r.present and {{ resent }}) as in_doubt,
        case when {{ resent }} then 0 else r.attempts end as attempts,
        r.key_contested or r.version <= y.contested_through as key_contested
    from (
        select older.* from ({{ older }}) as older
        {% if newest %}
        left join {{ newest if state else dbt_retl.recent_attempts_sql() }} as a on a.state_id = older.state_id and a.record_key = older.record_key
        where a.record_key is null
        union all
        select {{ columns }} from {{ newest }} as a where not gone
        {% endif %}
    ) as r
    inner join {{ states }} as y on y.state_id = r.state_id
{% endmacro %}

{# One sync's bounds stand in place. Those of all syncs are named at the top of `records_sql`. #}
{% macro version_bounds(state) %}{{ dbt_retl.version_bounds_sql(state) if state else 'bounds' }}{% endmacro %}

{% macro version_bounds_sql(state) -%}
    (select {{ 'cast(' ~ dbt_retl.quoted(state.state_id) ~ ' as ' ~ dbt_retl.dialect().text ~ ') as ' if state else '' }}state_id
    {%- for name in ('starts_after', 'merged_through', 'first_load_through', 'resend_through', 'contested_through') -%}
        , {{ (state[name] or 0) | int if state else 'coalesce(' ~ name ~ ', 0)' }} as {{ name }}
    {%- endfor %}{{ '' if state else ' from ' ~ dbt_retl.stored('sync_states') }})
{%- endmacro %}

{# Either what a first load has confirmed, or all the others. #}
{% macro unmerged_outcomes_sql(state, of_first_load) -%}
    select o.* from {{ dbt_retl.stored('run_outcomes') }} as o inner join {{ dbt_retl.version_bounds(state) }} as y on y.state_id = o.state_id
    where o.version > y.merged_through and {{ '' if of_first_load else 'not ' }}(o.done and o.version <= y.first_load_through)
{%- endmacro %}

{% macro recent_attempts_sql(state=none) -%}
    {% set plans = (state.unmerged_plans or '').split() + ([state.sent_plan_id] if state.is_open else []) if state else none -%}
    ({{ dbt_retl.attempts_sql(dbt_retl.unmerged_outcomes_sql(state, false), plans, state if state and state.is_open else none) }})
{%- endmacro %}

{% macro newest_attempts_sql(state) -%}
    {{ dbt_retl.newest(dbt_retl.recent_attempts_sql(state), 'state_id, ' ~ dbt_retl.snippet('bytewise', 'record_key'), 'version desc') }}
{%- endmacro %}

{# What each outcome makes of its record. A change holds what the record was before, so no older row is needed. #}
{% macro attempts_sql(outcomes=none, plans=none, open=none) %}
    {% set table = dbt_retl.stored('run_outcomes') %}
    {% set outcomes = outcomes or 'select * from ' ~ table %}
    {% set in_plans = dbt_retl.among('plan_id', plans) if plans is not none else 'true' %}
    {% set existed = "(c.present and (c.op = 'renamed' or not o.absent))" %}
    {{ dbt_retl.confirmed_sql(outcomes, plans) }}
    union all
    select
        o.version, o.version, case when c.op = 'renamed' then 0 when o.status = 'sending' then c.attempts else o.attempts end, o.recorded_at,
        coalesce(o.tried_at, c.tried_at), o.in_doubt or {{ existed }}, o.in_doubt or (c.in_doubt and {{ existed }}), c.key_contested and {{ existed }},
        o.state_id, case when o.status = 'sending' or c.op = 'renamed' then 'in_doubt' else o.status end, {{ dbt_retl.stored_key() }}, c.primary_key,
        case when c.op = 'renamed' then 'update' else c.op end, o.run_id,
        case when c.op <> 'renamed' then {{ dbt_retl.change_id_sql() }} end,
        case when c.op <> 'renamed' then {{ dbt_retl.attempt_digest('c.old_keys', 'c.fields') }} end,
        o.error, case when {{ existed }} then c.destination_id end, case when o.status = 'sending' then c.receipt else o.receipt end,
        case when {{ existed }} then coalesce(c.previous_match, c.match_value) else c.match_value end, case when {{ existed }} then c.previous_fields end,
        o.plan_id, false
    from (
        {# Once a run has ended, it has given an outcome to all that it sent. #}
        {% set kept = 'state_id, plan_id, run_id, version, block, first_seq, last_seq, status, in_doubt, absent, case_insensitive, recorded_at,
            attempts, tried_at, error, receipt' %}
        select o.{{ kept.split() | join(' o.') }} from ({{ outcomes }}) as o
        left join {{ dbt_retl.stored('run_events') }} as e on e.state_id = o.state_id and e.run_id = o.run_id and e.event = 'ended' and o.status = 'sending'
        where o.changes_state and not o.done and e.run_id is null and o.{{ in_plans if plans is not none else 'changes_state' }}
        {% if open %}
        union all
        select
            {{ dbt_retl.quoted(open.state_id) }}, plan_id, {{ dbt_retl.quoted(open.sent_run_id) }}, {{ open.version | int }}, seq - mod(seq, 100), min(seq), max(seq),
            'sending', true, false, {{ dbt_retl.quoted(open.case_insensitive) }}, {{ dbt_retl.dialect().now }}, 0, null, null, null
        from {{ dbt_retl.stored('plan_changes') }} where plan_id = {{ dbt_retl.quoted(open.sent_plan_id) }} group by plan_id, 5
        {% endif %}
    ) as o
    inner join (select * from {{ dbt_retl.stored('plan_changes') }} where {{ in_plans }}) as c on {{ dbt_retl.outcome_covers('o') }}
    left join (select * from {{ table }} where status <> 'sending' and {{ in_plans }}) as later on {{ dbt_retl.outcome_covers('later') }}
        and (later.version > o.version or (o.status = 'sending' and (later.done or later.run_id = o.run_id)))
    where later.plan_id is null and (c.op in ('insert', 'update', 'delete', 'clear') or (c.op = 'renamed' and (o.in_doubt or c.in_doubt)))
{% endmacro %}

{# The part of `attempts_sql` for outcomes that are done. Postgres reads a union in parallel only if its types agree exactly. #}
{% macro confirmed_sql(outcomes, plans) %}
    {% set released, null = "c.op = 'release'", dbt_retl.null_of('text') %}
    {# An undo that had to leave a field is done, and yet its record is not as `fields` says. #}
    {% set doubted = '(o.in_doubt or (' ~ released ~ ' and c.in_doubt))' %}
    select
        o.version, coalesce(c.written_version, o.version) as written_version, cast(0 as {{ dbt_retl.dialect().int }}) as attempts, o.recorded_at as updated_at,
        {{ dbt_retl.null_of('instant') }} as tried_at, true as present, {{ doubted }} as in_doubt, {{ released }} and c.key_contested as key_contested,
        o.state_id, case when {{ doubted }} then 'in_doubt' else 'succeeded' end as status, {{ dbt_retl.stored_key() }} as record_key,
        c.primary_key, c.op, o.run_id, {{ null }} as change_id, {{ null }} as attempt_digest, {{ null }} as error,
        coalesce({{ dbt_retl.destination_id_sql() }}, c.destination_id) as destination_id, {{ null }} as receipt, c.match_value,
        case when {{ released }} then c.previous_fields else c.fields end as fields, o.plan_id, c.fields is null and not {{ released }} as gone
    from ({{ outcomes }}) as o
    inner join {{ dbt_retl.stored('plan_changes') }} as c on {{ dbt_retl.outcome_covers('o') }}
    where o.done and o.changes_state{{ ' and ' ~ dbt_retl.among('c.plan_id', plans) ~ ' and ' ~ dbt_retl.among('o.plan_id', plans) if plans is not none else '' }}
{% endmacro %}

{# An outcome covers a range of the changes `c` within one block of 100. The block makes it an equi-join, and the state
   lets a query for one sync skip the others' changes. #}
{% macro outcome_covers(o) -%}
    {{ o }}.state_id = c.state_id and {{ o }}.plan_id = c.plan_id
    and {{ o }}.block = c.seq - mod(c.seq, 100) and c.seq between {{ o }}.first_seq and {{ o }}.last_seq
{%- endmacro %}

{# A first plan is made before it is known whether the destination ignores case. #}
{% macro stored_key() %}case when o.case_insensitive then {{ dbt_retl.folded('c.record_key') }} else c.record_key end{% endmacro %}

{# Only a repeat stores its ID, which it takes from the attempt before. #}
{% macro change_id_sql() %}coalesce(c.change_id, c.plan_id || '-' || cast(c.seq as {{ dbt_retl.dialect().text }})){% endmacro %}

{# The IDs of a range stand in one list, as a row for each would defeat the ranges. #}
{% macro destination_id_sql() %}coalesce({{ dbt_retl.snippet('list_item', 'o.destination_ids', 'c.seq - o.first_seq + 1') }}, o.destination_id){% endmacro %}

{# Where a text's length is limited, the two may not fit in one. #}
{% macro attempt_digest(old_keys, fields) %}
    {% set parts = [dbt_retl.snippet('md5', old_keys), dbt_retl.snippet('md5', fields)] if dbt_retl.dialect().longest_text else [old_keys, fields] %}
    {{ return(dbt_retl.snippet('md5', 'coalesce(' ~ parts | join(", '') || coalesce(") ~ ", '')")) }}
{% endmacro %}

{#
    From format 1: statements to go `before` and `after` the new tables are made, and the `rows` that each starts with.
    The new version goes in first, which turns older runners away, and the old one goes out once its tables are gone.
#}
{% macro migration_from_1(store) %}
    {% set old, dialect = dbt_retl.store_schema() ~ '._retl_', dbt_retl.dialect() %}
    {% set record = 'sync_name as state_id, epoch as version, epoch as written_version, attempts, updated_at, updated_at as tried_at, present, in_doubt,
        disputed as key_contested, status, record_key, primary_key, op, run_id, change_id, attempt as attempt_digest, error, destination_id, match_value, fields' %}
    {# A run that was left open is settled as format 1 would have: what it may have sent is in doubt. #}
    {% set unsettled = '(select u.* from ' ~ old ~ 'unsettled as u inner join ' ~ old ~ 'syncs as y on y.sync_name = u.sync_name
        where not u.assumed or u.seq <= y.reach)' %}
    {% set records %}
        select {{ record }} from {{ unsettled }} as u where not gone
        union all
        select {{ record }} from {{ old }}state as s
        where not exists (select 1 from {{ unsettled }} as u where u.sync_name = s.sync_name and u.record_key = s.record_key)
    {% endset %}
    {% set changes %}
        select
            c.sync_name as state_id, c.plan_id, c.seq, c.op, c.record_key, c.primary_key, c.match_value, c.fields, c.previous_fields, c.error, c.change_id, c.attempts,
            c.former as old_keys, s.tried_at, s.destination_id, coalesce(s.present, false) as present, c.in_doubt or coalesce(s.in_doubt, false) as in_doubt,
            coalesce(s.key_contested or s.primary_key <> c.primary_key, false) as key_contested, nullif(s.match_value, c.match_value) as previous_match
        from {{ old }}changes as c
        left join {{ old }}syncs as y on y.sync_name = c.sync_name
        left join {{ dbt_retl.stored('merged_records') }} as s
            on s.state_id = c.sync_name and s.record_key = case when y.folds then {{ dbt_retl.folded('c.record_key') }} else c.record_key end
    {% endset %}
    {% set plan, state, run = {}, {}, {} %}
    {% for column, path in {'record_identity': 'identity', 'model_columns': 'columns', 'relation': 'origin.relation', 'cursor_value': 'cursor.value',
        'field_kinds': 'fields', 'waiting_columns': 'waiting', 'widest': 'widest', 'saw_event': 'epoch', 'saw_open_run': 'saw_open_run',
        'case_insensitive': 'folded', 'account': 'account', 'target': 'origin.target', 'has_started': 'started', 'approved_plan_id': 'approved'}.items() %}
        {% set row = state if column in ('account', 'target', 'has_started', 'approved_plan_id') else plan %}
        {% do row.update({column: dbt_retl.json_field('details', path.split('.'))}) %}
    {% endfor %}
    {% do plan.update(state_id='sync_name', recorded_at='planned_at', blocked_by="case when blocked is null then null when "
        ~ dbt_retl.json_field('details', ['gated']) ~ " = 'true' then 'gate' else 'block' end") %}
    {% do state.update(state_id='sync_name', event="'migrated'", recorded_at=dialect.now, event_number='epoch', version='epoch', merged_through='epoch',
        sent_plan_id='plan_id', sent_run_id='run_id', case_insensitive='folds', merged_at=dialect.now, trimmed_at=dialect.now,
        record_identity=plan.record_identity, relation=plan.relation, model_columns=plan.model_columns) %}
    {% do run.update(state_id='sync_name', event="case when status = 'running' then 'started' else 'ended' end", recorded_at='coalesce(finished_at, started_at)') %}
    {% set outcome = {
        'state_id': 'sync_name', 'version': '0', 'tried_at': 'recorded_at', 'absent': "status = 'skipped'", 'case_insensitive': 'false',
        'in_doubt': "in_doubt and status not in ('succeeded', 'baseline')",
        'done': "status in ('succeeded', 'baseline', 'moot')", 'changes_state': "op <> 'invalid' and status not in ('twin', 'moot')",
        'status': "case status when 'waiting' then 'rejected' when 'baseline' then 'skipped' when 'twin' then 'invalid'"
            ~ " when 'unanswered' then 'in_doubt' when 'moot' then 'already_delivered' else status end"} %}
    {% set build = {'invocation_id': "coalesce(invocation_id, 'migrated')", 'recorded_at': dialect.now,
        'status': "case when invocation_id is not null then 'started' when status = 'tainted' then 'built_from_bad_data'"
            ~ " when status = 'outdated' then 'built_from_failed_test' when status = 'suspect' then 'built' else status end"} %}
    {% set syncs = '(select y.*, p.field_kinds from ' ~ old ~ 'syncs as y left join (select plan_id, ' ~ plan.field_kinds ~ ' as field_kinds from '
        ~ old ~ 'plans) as p on p.plan_id = y.plan_id)' %}
    {# With nothing missing, all is copied, and the old tables may be half dropped. #}
    {% set names = dbt_retl.fetch('select distinct sync_name from ' ~ old ~ ('plans' if store.missing else 'plan_events')) %}
    {% set after = dbt_retl.view_statements(names | map(attribute='sync_name') | list, replace=true) %}
    {% for name in ('unsettled', 'nodes', 'plans', 'changes', 'syncs', 'runs', 'outcomes', 'state') %}
        {% do after.append('drop ' ~ ('view' if loop.first else 'table') ~ ' if exists ' ~ old ~ name ~ dialect.cascade) %}
    {% endfor %}
    {{ return({
        'before': [] if store.newest == 2 else ['insert into ' ~ old ~ 'format (version) values (2)'],
        'rows': {
            'merged_records': dbt_retl.copied('merged_records', '(' ~ records ~ ')', {}, lacks='receipt'),
            'plan_changes': dbt_retl.copied('plan_changes', '(' ~ changes ~ ')', {}, lacks='receipt written_version saved_fields'),
            'plan_events': dbt_retl.copied('plan_events', old ~ 'plans', plan, lacks='max_refused cursor_shape held_by changed_keys rekeyed accept'),
            'run_outcomes': dbt_retl.copied('run_outcomes', old ~ 'outcomes', outcome, lacks='destination_ids receipt unchanged'),
            'builds': dbt_retl.copied('builds', old ~ 'nodes', build, lacks='subject'),
            'run_events': dbt_retl.copied('run_events', syncs, state, has='sync_name is_open field_kinds') ~ ' union all '
                ~ dbt_retl.copied('run_events', old ~ 'runs', run, has='sync_name run_id plan_id claimed status triggered_by started_at finished_at
                    inserted updated deleted rejected invalid skipped parked pending error'),
        } if store.missing else {},
        'after': after + ['delete from ' ~ old ~ 'format where version < 2'],
    }) }}
{% endmacro %}

{# Each column of a new table: from `given`, else from the old one of its name, unless the source `lacks` that or `has` only others. #}
{% macro copied(table, source, given, lacks='', has=none) -%}
    select
    {% for column, kind in dbt_retl.tables()[table].columns.items() %}
        {% set kept = column in has.split() if has else column not in lacks.split() %}
        cast({{ given.get(column, column if kept else 'null') }} as {{ dbt_retl.dialect()['text' if kind == 'id' else kind] }})
            as {{ column }}{{ ',' if not loop.last else '' }}
    {% endfor %}
    from {{ source }} as format_1
{%- endmacro %}

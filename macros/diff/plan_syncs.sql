{# Freezes each sync's diff. Bookkeeping is done for all syncs at once. #}
{% macro plan_syncs(syncs, gates) %}
    {% set syncs = dbt_retl.begin_plans(syncs, announce=true) %}
    {# Read only now that no older plan can be claimed. #}
    {% set states = dbt_retl.by_sync('sync_states') %}
    {% set plans, jobs = [], [] %}
    {% for sync in syncs %}
        {% set job = dbt_retl.draft_plan(sync, gates[sync.name], dbt_retl.state_of(sync, states)) %}
        {% do plans.append(job.plan) if job.plan.blocked_by else jobs.append(job) %}
    {% endfor %}
    {% do dbt_retl.create_missing_views(syncs) %}
    {% set risky = [] if dbt_retl.dialect().catches_errors or dbt_version.startswith('1.') else jobs | selectattr('is_view') | list %}
    {% do dbt_retl.freeze(jobs | rejectattr('is_view') | list if risky else jobs, gates, plans) %}
    {% do dbt_retl.freeze_one_by_one(risky, gates) if risky else none %}
    {% do dbt_retl.discard_superseded(syncs) if syncs else none %}
    {% do dbt_retl.drop_stale_scratch() if dbt_retl.dialect().create_scratch else none %}
{% endmacro %}

{# Where nothing can catch an error, a view that fails on being read ends the hook. So those that did so before go last. #}
{% macro freeze_one_by_one(jobs, gates) %}
    {% set failed = dbt_retl.fetch('select sync_name from ' ~ dbt_retl.stored('latest_plans')
        ~ " where blocked_by = 'reading' group by sync_name order by max(planned_at)") | map(attribute='sync_name') | list %}
    {% set by_name = dict(zip(jobs | map(attribute='plan.sync_name') | list, jobs)) %}
    {% for name in by_name | reject('in', failed) | list + failed | select('in', by_name) | list %}
        {% set job = by_name[name] %}
        {% do log('dbt_retl: ' ~ name ~ ': reading the model ' ~ job.model, info=true) %}
        {% do dbt_retl.record_plans([dict(job.plan, blocked_by='reading', blocked='reading the model ' ~ job.model
            ~ " failed or has not ended. See dbt's log, mend the model and build it again.")]) %}
        {% do dbt_retl.freeze([job], gates, []) %}
    {% endfor %}
{% endmacro %}

{# All that a diff needs. If there is to be none, its plan is blocked. #}
{% macro draft_plan(sync, gate, state) %}
    {% set problems, known = sync.problems | list, fromjson(state.model_columns or '{}') if state else {} %}
    {% set plan = dict(dbt_retl.new_plan(sync, state), block=dbt_retl.as_json(sync.block, problems), blocked_by=none, blocked=none) %}
    {% set spec = dbt_retl.parse_block(sync, fromjson(plan.block), problems) %}
    {% if sync.is_name_disputed and not state %}
        {% do problems.append("`renamed_from` is '" ~ sync.former_name ~ "', which another sync has or claims too. Only one can have that state.") %}
    {% endif %}
    {% if not problems and not gate.untested %}
        {{ return({'plan': dict(plan, blocked_by='gate', blocked=gate.reason)}) }}
    {% endif %}
    {% set mapping = none if problems else dbt_retl.resolve_mapping(sync, spec, known, problems) %}
    {% set identity = dbt_retl.identity_of(spec, mapping) if mapping else none %}
    {% do plan.update(dict(mapping.facts, record_identity=tojson(identity), accept=spec.accept)) if mapping else none %}
    {% set state = state if state and state.record_identity else none %}
    {% set changed = dbt_retl.changed_parts(fromjson(state.record_identity), identity, known, mapping.columns) if state and not problems else [] %}
    {% set state = dbt_retl.state_after_change(state, changed, spec, plan, problems) if changed else state %}
    {% if problems %}
        {% set file = (sync.node['patch_path'] or sync.node['original_file_path']).split('://')[-1] %}
        {{ return({'plan': dict(plan, blocked_by='block', blocked=file ~ ', model ' ~ sync.node['name'] ~ ': ' ~ problems | unique | join(' '))}) }}
    {% endif %}

    {% set relation = dbt_retl.all_rows(sync.node) %}
    {% set attempts = dbt_retl.newest_attempts_sql(state) if state and (state.unmerged_plans or state.is_open) else none %}
    {% set job = {
        'plan': plan, 'spec': spec, 'mode': spec.mode, 'mapping': mapping, 'state': state, 'unsendable': [], 'used': [],
        'name': sync.name, 'model': sync.node['name'] ~ (' with its `where`' if spec.where else ''), 'is_view': spec.where or dbt_retl.is_view(sync.node),
        'relation': '(select * from ' ~ relation ~ ' as unfiltered where (' ~ spec.where ~ '\n))' if spec.where else relation,
        'records': '(' ~ dbt_retl.records_sql(state, attempts) ~ ')' if state else none, 'attempts': attempts,
    } %}
    {% for field in mapping.primary_key + dbt_retl.leaves(mapping.fields) if field.column and field.column not in job.used %}
        {% set test = dbt_retl.is_not_json(field.column) %}
        {% do job.used.append(field.column) %}
        {% do job.unsendable.append((field.column, test)) if test else none %}
    {% endfor %}
    {% if mapping.cursor %}
        {% do job.used.append(mapping.cursor) if mapping.cursor not in job.used else none %}
        {# The last run's cursor counts only for the mapping that it was made with. #}
        {% do plan.update(cursor_shape=local_md5(mapping.json ~ mapping.cursor.sql ~ mapping.cursor.type ~ spec.mode.name)) %}
        {% if state and state.cursor_value and state.cursor_shape == plan.cursor_shape and not spec.mode.rewrites %}
            {% do job.update(since='cast(' ~ dbt_retl.quoted(state.cursor_value) ~ ' as ' ~ mapping.cursor.type ~ ')') %}
        {% endif %}
    {% endif %}
    {{ return(job) }}
{% endmacro %}

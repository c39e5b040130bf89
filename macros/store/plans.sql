{# A plan starts out blocked, and stays so if the hook does not get to its end. A first plan gives the state its ID. #}
{% macro new_plan(sync, state) %}
    {% set plan_id = run_started_at.strftime('%y%m%d%H%M%S') ~ local_md5(invocation_id ~ sync.name)[:10] %}
    {{ return({
        'sync_name': sync.name, 'plan_id': plan_id, 'invocation_id': invocation_id, 'model': sync.node['unique_id'],
        'relation': sync.node['relation_name'], 'target': target.name,
        'cloud_job_id': env_var('DBT_CLOUD_JOB_ID', '') or none, 'cloud_context': env_var('DBT_CLOUD_INVOCATION_CONTEXT', '') or none,
        'state_id': state.state_id if state else plan_id, 'saw_event': state.event_number | int if state else 0,
        'saw_open_run': state.is_open if state else false, 'case_insensitive': state.case_insensitive if state else false,
        'blocked_by': 'planning',
        'blocked': 'the dbt command that started at ' ~ run_started_at.strftime('%Y-%m-%d %H:%M:%S') ~ ' UTC has not finished planning. '
            ~ 'If it is no longer running, see its log and run `dbt build -s +' ~ sync.node['name'] ~ '`.',
    }) }}
{% endmacro %}

{# Blocks the syncs until they are planned. It returns them without those whose state here is another target's. #}
{% macro begin_plans(syncs, announce=false) %}
    {% set states, ours, plans = dbt_retl.by_sync('sync_states') if syncs else {}, [], [] %}
    {% for sync in syncs %}
        {% set state = dbt_retl.state_of(sync, states) %}
        {% if not state or state.target in (none, target.name) or state.relation == sync.node['relation_name'] %}
            {% do ours.append(sync) %}
            {% do plans.append(dbt_retl.new_plan(sync, state)) %}
        {% elif announce %}
            {% do dbt_retl.warn(sync.name ~ ' is not planned: its state in this schema is the target ' ~ state.target ~ "'s. "
                ~ 'Have generate_schema_name give each target its own schema for dbt_retl, or set the var retl_targets.') %}
        {% endif %}
    {% endfor %}
    {% do dbt_retl.record_plans(plans) %}
    {{ return(ours) }}
{% endmacro %}

{% macro record_plans(plans) %}
    {% set now = dbt_retl.dialect().now %}
    {% for plan in (plans if dbt_retl.dialect().longest_text else []) %}
        {% do dbt_retl.fit_plan(plan, dbt_retl.dialect().longest_text) %}
    {% endfor %}
    {% for some in plans | batch(25) %}
        {% set columns = dbt_retl.tables().plan_events.columns | select('in', some | map('list') | sum(start=[])) | list %}
        {% set insert %}
            insert into {{ dbt_retl.stored('plan_events') }} (planned_at, recorded_at, {{ columns | join(', ') }}) values
            {% for plan in some %}
            ({{ now }}, {{ now }}{% for column in columns %}, {{ 'null' if plan.get(column) is none else dbt_retl.quoted(plan[column]) }}{% endfor %}){{ ',' if not loop.last else '' }}
            {% endfor %}
        {% endset %}
        {% do dbt_retl.commit_statement(insert) %}
    {% endfor %}
{% endmacro %}

{# Where a text holds only so many bytes, a message is shortened, and anything else that is longer blocks the plan. #}
{% macro fit_plan(plan, most) %}
    {% for name, text in plan.items() | list if text is string and modules.re.sub('%..', '.', text | urlencode) | length > most %}
        {% do plan.update({name: text[:most // 4] ~ '...'} if name in ('blocked', 'held', 'schema_changes') else {name: none, 'blocked_by': 'block',
            'blocked': 'its ' ~ name.replace('_', ' ') ~ ' would take over ' ~ most ~ ' bytes, which is the most that this warehouse stores as one text. '
                ~ 'Give the model fewer columns, or the sync a shorter block.'}) %}
    {% endfor %}
{% endmacro %}

{# Appends each plan again, with what its gate says now. #}
{% macro record_gates(reasons) %}
    {% set same = dbt_retl.tables().plan_events.columns | reject('in', ['recorded_at', 'blocked_by', 'blocked']) | join(', ') %}
    {% set reason %}
        case {% for id, reason in reasons.items() if reason %}when plan_id = '{{ id }}' then {{ dbt_retl.quoted(reason) }} {% endfor %}
        when false then {{ dbt_retl.null_of('text') }} end
    {% endset %}
    {% do dbt_retl.commit_statement('insert into ' ~ dbt_retl.stored('plan_events') ~ ' (recorded_at, blocked_by, blocked, ' ~ same ~ ') select '
        ~ dbt_retl.dialect().now ~ ', case when ' ~ reason ~ " is not null then 'gate' end, " ~ reason ~ ', ' ~ same
        ~ ' from ' ~ dbt_retl.stored('latest_plans') ~ ' where ' ~ dbt_retl.among('plan_id', reasons | list)) %}
{% endmacro %}

{#
    Drops the changes of the plans before the newest that no run claimed. A runner claims first and then looks for a
    newer plan, so one of the two always sees the other. A held plan can still be approved, so the first of a series
    is kept, and the last three. What this leaves goes when the audit is trimmed.
#}
{% macro discard_superseded(syncs) %}
    {% set runs = dbt_retl.stored('run_events') %}
    {% set query %}
        select plan_id from (
            select
                plan_id, changes, held, lag(held) over (partition by sync_name order by planned_at) as held_before,
                row_number() over (partition by sync_name order by planned_at desc) as age
            from (
                select p.sync_name, p.plan_id, max(p.changes) as changes, max(p.planned_at) as planned_at, count(coalesce(p.held, r.plan_id)) > 0 as held
                from {{ dbt_retl.stored('plan_events') }} as p left join {{ runs }} as r on r.plan_id = p.plan_id and r.status = 'held'
                where p.changes is not null and {{ dbt_retl.among('p.sync_name', syncs | map(attribute='name') | list) }} group by p.sync_name, p.plan_id
            ) as frozen
        ) as plans
        where changes > 0 and case when held then age in (5, 6) and held_before else age in (2, 3) end
            and plan_id not in (select plan_id from {{ runs }} where claimed)
    {% endset %}
    {% set unused = dbt_retl.fetch(query) | map(attribute='plan_id') | list %}
    {% do dbt_retl.commit_statement('delete from ' ~ dbt_retl.stored('plan_changes') ~ ' where ' ~ dbt_retl.among('plan_id', unused)) if unused else none %}
{% endmacro %}

{% macro announce(plan) %}
    {% set name = plan.sync_name %}
    {% if plan.get('changes') is not none %}
        {% do log('dbt_retl: ' ~ name ~ ': ' ~ dbt_retl.counts_text(plan) ~ ' (plan ' ~ plan.plan_id ~ ')', info=true) %}
    {% endif %}
    {% do log('dbt_retl: ' ~ name ~ ': ' ~ plan.schema_changes, info=true) if plan.schema_changes else none %}
    {% if plan.blocked or plan.held %}
        {# One approval lifts every hold, and only the runner can see what a new field would overwrite. #}
        {% set remedy = 'To see all that it would change: `dbt-retl plan -s ' ~ name ~ ' --live`.' if plan.get('has_new_fields')
            else 'To send it: `dbt-retl run -s ' ~ name ~ ' --approve ' ~ plan.plan_id ~ '`.' %}
        {% do dbt_retl.warn(name ~ ' is blocked: ' ~ plan.blocked if plan.blocked else name ~ ' is held: ' ~ plan.held ~ ' ' ~ remedy) %}
    {% endif %}
{% endmacro %}

{% macro counts_text(counts) -%}
    {% for name in ('inserts', 'updates', 'deletes') %}{{ counts[name] | int }} {{ name[:-1] if counts[name] == 1 else name }}, {% endfor %}{{ counts.invalid | int }} invalid
{%- endmacro %}

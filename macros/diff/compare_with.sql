{#
    For `dbt-retl plan --against`: plans the models as they stand from the state in another `schema`, which it only reads.
    The plans are kept here until the next comparison, under names that no sync can have, so that no run sends them.
#}
{% macro compare_with(sync, schema) %}
    {% set syncs, problem = dbt_retl.named_syncs(sync), dbt_retl.prepare_store() %}
    {% do dbt_retl.fail(problem) if problem else none %}
    {% set earlier = dbt_retl.stored('plan_events') ~ " where sync_name like '% compared'" %}
    {% do dbt_retl.commit_statement('delete from ' ~ dbt_retl.stored('plan_changes') ~ ' where plan_id in (select plan_id from ' ~ earlier ~ ')') %}
    {% do dbt_retl.commit_statement('delete from ' ~ earlier) %}
    {% set states, plans, jobs = dbt_retl.by_sync('sync_states', schema), [], [] %}
    {% for sync in syncs %}
        {% set state = dbt_retl.state_of(sync, states) %}
        {% set job = dbt_retl.draft_plan(sync, {'untested': true}, dict(state, is_open=false, cursor_value=none) if state else none) %}
        {% do job.plan.update(sync_name=sync.name ~ ' compared', state_id=job.plan.plan_id) %}
        {% for sql in ('records', 'attempts') if job[sql] %}
            {% do job.update({sql: job[sql].replace(dbt_retl.stored(''), schema ~ '._retl_')}) %}
        {% endfor %}
        {% do plans.append(job.plan) if job.plan.blocked_by else jobs.append(job) %}
    {% endfor %}
    {% do dbt_retl.freeze(jobs, {}, plans) %}
{% endmacro %}

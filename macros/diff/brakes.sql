{# Why the plan is too big a surprise to go without approval, by the brake that holds it. An approval goes by those names. #}
{% macro brakes(job) %}
    {% set plan, mode, spec, holds = job.plan, job.mode, job.spec, {} %}
    {% set acted_on = plan.inserts + plan.updates + plan.deletes %}
    {% if (mode.events or mode.erases) and not (job.state and job.state.has_started) and acted_on > 10 %}
        {{ return({'first_plan': 'it is the first plan of this ' ~ mode.name ~ ' sync, and would act on ' ~ acted_on ~ ' past rows. To skip them: '
            ~ '`dbt-retl reset -s ' ~ job.name ~ ' --baseline`.'}) }}
    {% endif %}
    {% set checks = dbt_retl.blanked_fields(job) + [
        {'key': 'max_renames', 'rows': plan.renames, 'verb': 'change the match value of'},
        {'key': 'max_updates', 'rows': plan.updates if spec.max_updates else 0, 'verb': 'update'}] %}
    {# Counting the records reads them all, and most plans are too small to need it. #}
    {% set suspects = [] %}
    {% for check in checks if check.rows > dbt_retl.allowed(spec[check.key], 0) %}
        {% do suspects.append(check) %}
    {% endfor %}
    {% set records = dbt_retl.fetch('select count(*) as records from ' ~ job.records ~ ' as s where present'
        ~ ('' if mode.on_remove else " and op <> 'release'"), large=true)[0].records | int
        if job.state and (plan.deletes or mode.rewrites or suspects) else 0 %}
    {% set lost = records - plan.inserts if mode.rewrites else plan.deletes %}
    {% set verb = 'delete' if mode.erases else mode.on_remove %}
    {% if mode.rewrites %}
        {# A row that the destination refuses is lost too, so the runner must know how many more may go. #}
        {% set room = dbt_retl.allowed(spec.max_deletes, [records, plan.inserts] | max, 10000) %}
        {% do plan.update(max_refused=(room - lost if 0 < lost and lost <= room else room) | int) %}
    {% endif %}
    {% for check in [{'key': 'max_deletes', 'rows': lost, 'verb': verb, 'most': 10000}] + suspects
        if check.rows > dbt_retl.allowed(spec[check.key], records, check.most) and not dbt_retl.is_unlimited(spec[check.key]) %}
        {% do holds.update({check.name or check.key: 'it would ' ~ check.verb ~ ' ' ~ check.rows ~ ' of ' ~ records ~ ' records, which is over '
            ~ ('`' ~ check.key ~ '`.' if spec[check.key] else 'the default `' ~ check.key ~ '` of 20%' ~ (' or 10,000.' if check.most else '.'))}) %}
    {% endfor %}
    {% set empties = not plan.inserts and not plan.updates and not mode.erases and lost >= records and (lost or (mode.rewrites and not job.state)) %}
    {% if empties and not dbt_retl.is_unlimited(spec.max_deletes) %}
        {% do holds.update(max_deletes='it would ' ~ verb ~ ' all ' ~ records ~ ' records.' if lost
            else 'the model has no rows to send, so it would empty the dataset.') %}
    {% endif %}
    {{ return(holds) }}
{% endmacro %}

{# How many of the records a limit lets through. The default is 20%, but always 10 and never over `most`. #}
{% macro allowed(limit, records, most=none) %}
    {{ return([10, [records * 0.2, most or records] | min] | max if not limit
        else records * (limit[:-1] | float) / 100 if limit.endswith('%') else limit | int) }}
{% endmacro %}

{% macro is_unlimited(limit) %}
    {{ return(limit and limit.endswith('%') and limit[:-1] | float >= 100) }}
{% endmacro %}

{# For each field, at any depth, in how many records it loses its value. The worst comes first. #}
{% macro blanked_fields(job) %}
    {% set rewritten = job.plan.inserts if job.mode.rewrites else job.plan.updates %}
    {% if not job.state or rewritten <= dbt_retl.allowed(job.spec.max_blanks, 0) %}
        {{ return([]) }}
    {% endif %}
    {% set paths = dbt_retl.leaves(job.mapping.fields) | map(attribute='path') | list %}
    {% set query %}
        select
        {% for path in paths %}
            {# The text searches spare most rows the parsing: the field is not blank, or was blank before wherever it stands. #}
            {% set label = dbt_retl.as_json(path[-1]) ~ ':' %}
            count(case
                when {{ dbt_retl.snippet('position', 'blanks_now', dbt_retl.quoted(label ~ 'null')) }} = 0 then null
                when {{ dbt_retl.snippet('position', 'blanks_before', dbt_retl.quoted(label ~ 'null')) }} > 0
                    and {{ dbt_retl.snippet('position', 'replace(blanks_before, ' ~ dbt_retl.quoted(label ~ 'null') ~ ", '')", dbt_retl.quoted(label)) }} = 0 then null
                when coalesce({{ dbt_retl.json_field('fields', path) }}, '') <> '' then null
                when coalesce({{ dbt_retl.json_field('previous_fields', path) }}, '') <> '' then 1
            end) as blanked_{{ loop.index }}{{ ',' if not loop.last else '' }}
        {% endfor %}
        from (
            select fields, previous_fields, replace(fields, '":""', '":null') as blanks_now, replace(previous_fields, '":""', '":null') as blanks_before
            from {{ dbt_retl.stored('plan_changes') }}
            where plan_id = {{ dbt_retl.quoted(job.plan.plan_id) }} and op in ('insert', 'update') and previous_fields is not null
                and (fields like '%":null%' or fields like '%":""%')
            {{ dbt_retl.dialect().once }}
        ) as c
    {% endset %}
    {% set checks = [] %}
    {% for path, rows in zip(paths, dbt_retl.fetch(query, large=true)[0].values() | list) %}
        {# An approval finds a field by its name alone, so it must be told of one that stands in several objects. #}
        {% set name = 'max_blanks ' ~ path[-1] if paths | map('last') | select('eq', path[-1]) | list | length == 1 else 'shared_name ' ~ path | join('.') %}
        {% do checks.append({'key': 'max_blanks', 'name': name, 'rows': rows | int, 'verb': "blank the field '" ~ path | join('.') ~ "' in"}) %}
    {% endfor %}
    {{ return(checks | sort(attribute='rows', reverse=true)) }}
{% endmacro %}

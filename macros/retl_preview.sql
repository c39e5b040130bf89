{# Prints what a plan would hold now: counts, and up to `limit` rows of each operation. It keeps nothing. #}
{% macro retl_preview(sync=none, limit=5) %}
    {% set syncs = dbt_retl.named_syncs(sync) %}
    {% set states = dbt_retl.by_sync('sync_states') if syncs and dbt_retl.has_store() else {} %}
    {% for sync in syncs %}
        {% set job = dbt_retl.draft_plan(sync, {'untested': true}, dbt_retl.state_of(sync, states)) %}
        {% do print(sync.name ~ ' is blocked: ' ~ job.plan.blocked) if job.plan.blocked else dbt_retl.print_preview(dict(job, preview=true), limit | int) %}
    {% endfor %}
{% endmacro %}

{% macro print_preview(job, limit) %}
    {% do dbt_retl.dispatch('prepare_model')(job) %}
    {% set scratch = dbt_retl.stage_differences(job) if dbt_retl.dialect().create_scratch else none %}
    {% set query %}
        {{ job.with_clause or '' }} select op, primary_key, fields, previous_fields, error, place, total
        from (
            select diff.*, row_number() over (partition by op order by seq) as place, count(*) over (partition by op) as total
            from ({{ dbt_retl.diff_sql(job) }}) as diff
        ) as ranked
        where place <= {{ [limit, 1] | max }} and {{ dbt_retl.among('op', dbt_retl.counted_ops().values() | sum(start=[])) }}
        order by seq
    {% endset %}
    {% set rows, counts = dbt_retl.fetch(query, large=true), {} %}
    {% do adapter.execute('drop table ' ~ scratch) if scratch else none %}
    {% for count, ops in dbt_retl.counted_ops().items() %}
        {% do counts.update({count: rows | selectattr('op', 'in', ops) | selectattr('place', 'eq', 1) | map(attribute='total') | map('int') | sum}) %}
    {% endfor %}
    {% do print(job.plan.sync_name ~ ': ' ~ dbt_retl.counts_text(counts) ~ ('\n  ' ~ job.plan.schema_changes if job.plan.schema_changes else '')) %}
    {% for row in rows if row.place <= limit %}
        {% set old, parts = dbt_retl.json_members(row.previous_fields), [] %}
        {% for name, value in dbt_retl.json_members(row.fields).items() if row.op != 'update' or old.get(name) != value %}
            {% do parts.append(name ~ ': ' ~ (old.get(name, '(none)') ~ ' -> ' if row.op == 'update' else '') ~ value) %}
        {% endfor %}
        {% do print('  ' ~ row.op ~ ' ' ~ row.primary_key ~ '  ' ~ (row.error or parts | join(', ') or row.previous_fields or '')) %}
    {% endfor %}
{% endmacro %}

{# The top-level members of a JSON object, each as its own text. `fromjson` would round the numbers. #}
{% macro json_members(json) %}
    {% set members, at = {}, namespace(depth=0, tokens=[]) %}
    {% for token in modules.re.findall('"(?:[^"\\\\]|\\\\.)*"|[^"]', json[1:-1] ~ ',' if json and json != '{}' else '') %}
        {% set at.depth = at.depth + {'{': 1, '[': 1, '}': -1, ']': -1}.get(token, 0) %}
        {% if token == ',' and not at.depth %}
            {% do members.update({fromjson(at.tokens[0]): at.tokens[2:] | join}) %}
            {% set at.tokens = [] %}
        {% else %}
            {% do at.tokens.append(token) %}
        {% endif %}
    {% endfor %}
    {{ return(members) }}
{% endmacro %}

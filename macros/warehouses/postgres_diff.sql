{% macro postgres__store_diff(job) %}
    {% set block %}
        declare _retl_rows bigint; _retl_has_repeats boolean;
        begin
            {% if job.mapping.cursor %}
                {% set highest = dbt_retl.stored('scratch_' ~ job.plan.plan_id ~ '_cursor') %}
                create unlogged table {{ highest }} (value) as select {{ dbt_retl.highest_cursor(job) }};
                {{ dbt_retl.insert_note_sql(job, 'cursor', 'value') }} from {{ highest }};
                drop table {{ highest }};
            {% endif %}
            {% set needs_formats = job.used | selectattr('needs_formats') | list %}
            {% if needs_formats and job.is_view %}
                {% do dbt_retl.postgres_read_first(job) %}
            {% elif needs_formats %}
                perform {{ dbt_retl.postgres_formats() }};
            {% endif %}
            {# Workers would shuffle a first plan, and events and refreshed datasets keep the model's order. #}
            {% if job.with_clause or (not job.state and (job.mode.events or job.mode.rewrites)) %}
                {{ dbt_retl.insert_changes_sql(job) }};
            {% else %}
                {{ dbt_retl.postgres_staged_diff(job) }}
            {% endif %}
        end
    {% endset %}
    {# A block cannot catch an error in its own syntax, which a `where` may have. #}
    {% set block = 'begin execute ' ~ dbt_retl.quoted('do ' ~ dbt_retl.quoted(block)) ~ '; exception when others or query_canceled then '
        ~ dbt_retl.insert_note_sql(job, 'error', dbt_retl.postgres_error()) ~ '; end' %}
    {# Its steps must all see the same rows. #}
    {% do adapter.execute('commit; begin isolation level repeatable read; ' ~ dbt_retl.dialect().tuning ~ ' do ' ~ dbt_retl.quoted(block) ~ '; commit') %}
{% endmacro %}

{% macro postgres__prepare_model(job) %}
    {% set block = 'begin perform count(m.*) from (select ' ~ job.used | map(attribute='sql') | join(', ') ~ ' from ' ~ job.relation ~ ' as m) as m; '
        ~ "exception when others then raise 'reading the model " ~ job.model ~ " failed: %', " ~ dbt_retl.postgres_error() ~ '; end' %}
    {% do dbt_retl.commit_statement('do ' ~ dbt_retl.quoted(block)) if job.is_view else none %}
    {% do dbt_retl.postgres_read_first(job) %}
{% endmacro %}

{# An error about data can quote a value that is only ever sent hashed. #}
{% macro postgres_error() -%}
    case
        when left(sqlstate, 2) in ('40', '42', '53', '54', '55', '57', '58') then sqlerrm
        when left(sqlstate, 2) = '22' then regexp_replace(sqlerrm, ':? ?(".*"|: .*|[^ ]*[0-9@][^ ]*)', '', 'g')
        else 'a function raised the error ' || sqlstate
    end
{%- endmacro %}

{# These fix how ranges, intervals and floats read as text. #}
{% macro postgres_formats() -%}
    set_config('timezone', 'UTC', true) || set_config('datestyle', 'ISO, YMD', true)
    || set_config('intervalstyle', 'iso_8601', true) || set_config('extra_float_digits', '1', true)
{%- endmacro %}

{# Those settings would also change what a view holds. So all of it is read first, as a plain `select` would. #}
{% macro postgres_read_first(job) %}
    {% do job.update(
        with_clause='with _retl_model as (select ' ~ job.used | map(attribute='sql') | join(', ') ~ ' from ' ~ job.relation ~ ' as m), _retl_formats as (select '
            ~ dbt_retl.postgres_formats() ~ ' as formats from (select count(*) as n from _retl_model) as all_read where n >= 0)',
        relation='(select * from _retl_model where (select formats from _retl_formats) is not null)') %}
{% endmacro %}

{#
    Postgres runs neither an insert nor a full join in parallel. So the work goes into scratch tables, whose making it does
    share among its workers. They need no right to TEMP.
#}
{% macro postgres_staged_diff(job) %}
    {% set scratch, keys = dbt_retl.stored('scratch_' ~ job.plan.plan_id), dbt_retl.model_keys(job) %}
    {% set create = 'create unlogged table ' ~ scratch %}
    {% set model = '(' ~ dbt_retl.model_rows_sql(job, repeats=scratch ~ '_repeats') ~ ')' %}
    {# Counting numbers is far quicker than grouping, and nearly always shows that no key repeats. #}
    select count(*), false{% for key in keys %} or count(key_{{ loop.index }}) > count(distinct key_{{ loop.index }}){% endfor %}
    into _retl_rows, _retl_has_repeats from (
        select {% for key in keys %}{{ key.value if key.value != key.text else 'hashtextextended(' ~ key.text ~ ', 0)' }} as key_{{ loop.index }}, {% endfor %}true
        from {{ job.relation }} as m
    ) as keys;
    {% for key in keys %}
    {{ create }}_repeats_{{ loop.index }} as {{ key.repeats }} with no data;
    if _retl_has_repeats then insert into {{ scratch }}_repeats_{{ loop.index }} {{ key.repeats }}; end if;
    analyze {{ scratch }}_repeats_{{ loop.index }};
    {% endfor %}
    set local parallel_tuple_cost = 0;
    {% if not job.state %}
        {{ create }} as {{ model }};
    {% else %}
        {# No worker runs a window function, and the one that finds the newest attempts would keep them from all records. #}
        {% set records = job.records.replace(job.attempts, scratch ~ '_attempts') if job.attempts else job.records %}
        {% if job.attempts %}
        {{ create }}_attempts as select * from {{ job.attempts }} as a;
        analyze {{ scratch }}_attempts (state_id, record_key, gone);
        {% endif %}
        {% if job.since %}
        {{ create }}_invalid as {{ dbt_retl.lately_invalid_sql(job) }};
        analyze {{ scratch }}_invalid;
        {{ create }}_recent as select m.* from {{ model }} as m
        left join {{ records }} as s on s.record_key = m.record_key
        left join {{ scratch }}_invalid as i on i.record_key = m.record_key
        where {{ dbt_retl.differs_by_key() }} or m.recent or i.record_key is not null;
        analyze {{ scratch }}_recent (record_key);
        {{ create }}_known as select * from {{ records }} as s where record_key in (select record_key from {{ scratch }}_recent);
        {{ create }} as {{ dbt_retl.compared_sql(job, scratch ~ '_recent', 'left', scratch ~ '_known') }};
        {% else %}
        {{ create }} as {{ dbt_retl.compared_sql(job, dbt_retl.postgres_made_once(model), 'left', records) }};
        {% endif %}
        {# A row that is not in the scratch table has a record of its own. So counts tell whether any record has no row. #}
        if (select count(*) from {{ records }} as s) > _retl_rows - (
            select count(*) filter (where old_key is null or problem is not null) - count(distinct old_key) filter (where problem is not null) from {{ scratch }}
        ) then
            {{ create }}_departed as select * from {{ records }} as s where not exists (select 1 from {{ model }} as m where m.record_key = s.record_key);
            insert into {{ scratch }} {{ dbt_retl.compared_sql(job, '(select * from ' ~ model ~ ' as m where false)', 'right', scratch ~ '_departed') }};
        end if;
    {% endif %}
    {{ dbt_retl.insert_changes_sql(dict(job, staged='select * from ' ~ scratch)) }};
    drop table if exists {{ scratch }}{% for part in ('attempts', 'invalid', 'recent', 'known', 'departed', 'repeats_1', 'repeats_2') %}, {{ scratch }}_{{ part }}{% endfor %};
{% endmacro %}

{#
    The offset has a row's JSON made once, and not wherever a query names it. In quotes, it still lets workers share a join.
    With the key's statistics in sight, Postgres would turn that join round, and run it alone.
#}
{% macro postgres_made_once(model) -%}
    (select in_model, primary_key, record_key || '' as record_key, match_value, fields, problem, unsendable from {{ model }} as m offset '0')
{%- endmacro %}

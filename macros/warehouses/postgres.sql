{#
    tuning: a nested loop, which Postgres picks for tables with no statistics, would make the diff quadratic; and turning it
    off inflates costs enough to set off the JIT. list_json: an array of zeros gives the brackets of any number of dimensions.
#}
{% macro postgres__dialect() %}
    {{ return(dict(dbt_retl.default__dialect(),
        catches_errors=true, id='text collate "C"', now='statement_timestamp()',
        sha256="encode(sha256(convert_to({0}, 'UTF8')), 'hex')", bytewise='{0} collate "C"',
        replace_all="regexp_replace({0}, {1}, {2}, 'g')", find='substring({0} from {1})',
        member='({0}).{1}', is_struct='num_nonnulls({0}) = 1', any_item='exists (select from (select unnest({0}) as {1}) as items where {2})',
        list_json="case when cardinality({0}) = 0 then '[]' when {0} is not null then format(replace(to_json(array_fill(0, array(
            select array_length({0}, d) from generate_series(1, array_ndims({0})) as d)))::text, '0', '%s'),
            variadic array(select {2} from (select unnest({0}) as {1}) as items)) end",
        create_schema='create schema if not exists {1}', cascade=' cascade', once='offset 0', inline='not materialized',
        relations="select relname::text as name from pg_class where relkind in ('r', 'v', 'm', 'p')
            and relnamespace in (select oid from pg_namespace where nspname = (parse_ident({0}))[2])",
        find_marker="select 1 as found where to_regclass(quote_ident((parse_ident({0}))[2]) || '._retl_marker') is not null",
        take_turn='commit; begin isolation level read committed; select pg_advisory_xact_lock(1919251564, 0)',
        tuning="set local enable_nestloop = off; set local enable_mergejoin = off; set local jit = off;
            select set_config('work_mem', greatest(pg_size_bytes(current_setting('work_mem')) / 1024, 65536)::text, true);")) }}
{% endmacro %}

{# Postgres itself reads the relation's name, as only it knows how it folds one that is not quoted. #}
{% macro postgres__name_parts(node) %}{{ return([dbt_retl.quoted(node['relation_name']), none, none]) }}{% endmacro %}

{# From the catalog, as information_schema is slow and leaves materialized views out. #}
{% macro postgres__columns_of(node) %}
    {{ return(dbt_retl.postgres_columns('to_regclass(' ~ dbt_retl.quoted(node['relation_name']) ~ ')')) }}
{% endmacro %}

{# The columns of a `relation`, or else the one `type`. A domain counts as its base type. #}
{% macro postgres_columns(relation, type=none) %}
    {% set query %}
        with recursive typed (name, place, type, modifier) as (
            {% if type %}select ''::name, 0::smallint, {{ type }}::oid, -1
            {% else %}select attname, attnum, atttypid, atttypmod from pg_attribute where attrelid = {{ relation }} and attnum > 0 and not attisdropped{% endif %}
            union all
            select name, place, typbasetype, typtypmod from typed inner join pg_type as t on t.oid = type and typbasetype <> 0
        )
        select
            name::text, format_type(t.oid, null) as type, typrelid::bigint as relation,
            case when typcategory = 'A' then typelem::bigint else 0 end as item_type,
            case when typname in ('float4', 'float8') then current_setting('extra_float_digits')::int < 1
                else typcategory in ('T', 'R', 'G', 'U') and typname not in ('uuid', 'json', 'jsonb', 'bytea', 'hstore') end as needs_formats,
            case when typname = 'numeric' and modifier >= 0 then '.' || (modifier - 4) % 2048 else '' end as scale,
            case
                when typname in ('int2', 'int4', 'int8') then 'integer'
                when typname in ('numeric', 'float4', 'float8', 'money') then 'number'
                when typname in ('json', 'jsonb', 'hstore') or typcategory in ('A', 'C') then 'json'
                when typname in ('date', 'timestamp') then typname::text
                else case typname when 'bool' then 'boolean' when 'timestamptz' then 'instant' when 'bytea' then 'binary' else 'text' end
            end as kind
        from typed inner join pg_type as t on t.oid = type and typbasetype = 0
        order by place
    {% endset %}
    {% set columns = dbt_retl.fetch(query) %}
    {% for column in columns %}
        {% set members = dbt_retl.postgres_columns(column.relation | int, column.item_type | int) if column.relation | int or column.item_type | int else [] %}
        {% do column.update({'item': members[0]} if column.item_type | int else {'fields': members}) %}
        {% do column.update(needs_formats=true) if members | selectattr('needs_formats') | list else none %}
        {% do column.update(native=column.kind not in ('instant', 'binary') and column.type != 'money' and not members | rejectattr('native') | list) %}
    {% endfor %}
    {{ return(columns) }}
{% endmacro %}

{# `to_json` writes dates and times alike in any date style. #}
{% macro postgres__scalar_text(column) %}
    {% set value = column.sql %}
    {% if column.kind == 'instant' %}(btrim(to_json({{ value }} at time zone 'UTC')::text, '"') || 'Z')
    {% elif column.kind in ('date', 'timestamp') %}btrim(to_json({{ value }})::text, '"')
    {% elif column.kind == 'json' and column.type not in ('json', 'jsonb') %}to_json({{ value }})::text
    {% elif column.kind == 'binary' %}replace(encode({{ value }}, 'base64'), chr(10), '')
    {% elif column.type == 'money' %}{{ value }}::numeric::text
    {% elif column.type == 'inet' %}abbrev({{ value }})
    {# The padding of a char(n) is part of what `select` shows, and no part of what it equals. #}
    {% elif column.type == 'character' and not column.is_key %}(bpcharout({{ value }})::text collate "default")
    {# A column's own collation could call different texts equal, or clash with another's. #}
    {% elif column.kind == 'text' %}({{ value }}::text collate "default")
    {% else %}{{ value }}::text{% endif %}
{% endmacro %}

{% macro postgres__scalar_is_not_json(column) %}
    {% if column.type in ('numeric', 'real', 'double precision') %}{{ column.sql }}::{{ column.type }} in ('NaN', 'Infinity', '-Infinity')
    {% elif column.kind in ('date', 'timestamp', 'instant') %}({{ column.sql }} < '0001-01-01 00:00Z' or {{ column.sql }} = 'infinity'){% endif %}
{% endmacro %}

{# `json` stores a zero byte or half a surrogate pair, and refuses to read it. Here any other character will do. #}
{% macro postgres__json_field(json, path) %}
    {% set unreadable = '\\\\u(0000|d[89a-f][0-9a-f]{2})' %}
    (regexp_replace({{ json }}, '{{ unreadable }}', '\\u0041', 'gi')::json
    {% for key in path %}->{{ '>' if loop.last else '' }} {{ dbt_retl.quoted(fromjson(modules.re.sub(unreadable, 'A', dbt_retl.as_json(key)))) }} {% endfor %})
{% endmacro %}

{% macro postgres__commit_statement(sql) %}{% do adapter.execute('begin; ' ~ sql ~ '; commit') %}{% endmacro %}

{% macro postgres__create_table(name, create, lookup, rows) %}
    {{ return(dbt_retl.default__create_table(name, create, lookup, rows)
        + (['create index if not exists _retl_' ~ name ~ '_lookup on ' ~ dbt_retl.stored(name) ~ ' (' ~ lookup ~ ')'] if lookup else [])) }}
{% endmacro %}

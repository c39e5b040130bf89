{# A bare varchar holds 256 bytes. There are no sequences, and so no marker. #}
{% macro redshift__dialect() %}
    {{ return(dict(dbt_retl.default__dialect(),
        text='varchar(65535)', id='varchar(65535)', longest_text=65535, now='cast(sysdate as timestamptz)', trim='btrim({0}, {1})',
        concat='{0}', between_parts=' || ', json_string='json_serialize(cast({0} as super))', sha256='sha2({0}, 256)', hash='fnv_hash({0})',
        comma_list="listagg({0}, ',') within group (order by {1})", compose=dbt_retl.redshift_compose(),
        create_schema='create schema if not exists {1}', create_marker='', find_marker='',
        relations='select table_name as name from information_schema.tables where table_schema in ({1}, lower({1}))',
        columns='select table_schema, table_name, column_name, data_type, numeric_precision, numeric_scale from svv_columns
            where table_schema in ({1}, lower({1})) and table_name in ({2}, lower({2})) order by 1, 2, ordinal_position',
        columns_elsewhere='select schema_name as table_schema, table_name, column_name, data_type, numeric_precision, numeric_scale from svv_all_columns
            where database_name in ({0}, lower({0})) and schema_name in ({1}, lower({1})) and table_name in ({2}, lower({2})) order by 1, 2, ordinal_position')) }}
{% endmacro %}

{# Redshift cannot compose accents, so this does it for the letters of Europe's Latin alphabets. #}
{% macro redshift_compose() %}
    {% set edits = [] %}
    {% for accent, letters in {
        '\u0300': 'aàeèiìoòuù', '\u0301': 'aáeéiíoóuúyýcćlĺnńrŕsśzź', '\u0302': 'aâeêiîoôuûcĉgĝhĥjĵsŝwŵyŷ', '\u0303': 'aãnñoõiĩuũ', '\u0304': 'aāeēiīoōuū',
        '\u0306': 'aăeĕgğiĭoŏuŭ', '\u0307': 'cċeėgġzż', '\u0308': 'aäeëiïoöuüyÿ', '\u030a': 'aåuů', '\u030b': 'oőuű', '\u030c': 'cčdďeělľnňrřsštťzž', '\u0326': 'sștț', '\u0327': 'cçgģkķlļnņrŗsştţ', '\u0328': 'aąeęiįuų'}.items() %}
        {% do edits.append(modules.re.sub('(.)(.)', ", '\\1" ~ accent ~ "', '\\2')", letters)) %}
    {% endfor %}
    {{ return('replace(' * (edits | join).count(')') ~ 'lower({0})' ~ edits | join) }}
{% endmacro %}

{# Looking for the end of a statement, the adapter takes a last backslash to escape the closing quote. #}
{% macro redshift__text_literal(text) %}
    {% set literal = dbt_retl.backslash_literal(text ~ ('.' if text.endswith('\\') else ''), "\\'") %}
    {{ return('substring(' ~ literal ~ ', 1, ' ~ text | length ~ ')' if text.endswith('\\') else literal) }}
{% endmacro %}

{# information_schema leaves late-binding views out. Where names keep their case, the one as written sorts first. #}
{% macro redshift__columns_of(node) %}
    {% set rows = dbt_retl.catalog('columns' if node['database'] | lower == target.database | lower else 'columns_elsewhere', node) %}
    {% set columns, kinds = [], {
        'smallint': 'integer', 'integer': 'integer', 'bigint': 'integer', 'numeric': 'number', 'real': 'number', 'double precision': 'number',
        'boolean': 'boolean', 'date': 'date', 'timestamp without time zone': 'timestamp', 'timestamp with time zone': 'instant',
        'binary varying': 'binary', 'varbyte': 'binary', 'super': 'json'} %}
    {% for row in rows if row.table_schema == rows[0].table_schema and row.table_name == rows[0].table_name %}
        {% set type = row.data_type.split('(')[0] %}
        {% do columns.append({
            'name': row.column_name, 'identifier': row.column_name.replace('"', '""'), 'kind': kinds.get(type, 'text'),
            'type': 'numeric(' ~ row.numeric_precision ~ ',' ~ row.numeric_scale ~ ')' if row.data_type == 'numeric' else row.data_type if type == 'numeric' else type,
            'rounded': '_retl_rounded_' ~ loop.index if type in ('real', 'double precision') else none,
        }) %}
    {% endfor %}
    {{ return(columns) }}
{% endmacro %}

{% macro redshift__scalar_text(column) %}
    {% set value = "timezone('UTC', " ~ column.sql ~ ')' if column.kind == 'instant' else column.sql %}
    {% set text = 'cast(' ~ value ~ ' as varchar(65535))' %}
    {% if column.kind in ('timestamp', 'instant') %}
        ({{ dbt_retl.shortest_time('to_char(' ~ value ~ ", 'YYYY-MM-DD HH24:MI:SS.US')") }}{{ " || 'Z'" if column.kind == 'instant' else '' }})
    {% elif column.kind == 'date' %}to_char({{ value }}, 'YYYY-MM-DD')
    {% elif column.kind == 'boolean' %}case when {{ value }} then 'true' when not {{ value }} then 'false' end
    {% elif column.kind == 'json' %}json_serialize({{ value }})
    {% elif column.kind == 'binary' %}from_varbyte({{ value }}, 'base64')
    {% elif column.type in ('geometry', 'geography') %}st_astext({{ value }})
    {# The shortest text that reads back as the same float. The `rounded` one was made with fewer digits. #}
    {% elif column.type in ('real', 'double precision') %}
        case {% for candidate in (['m.' ~ column.rounded] if column.rounded else []) + ([text] if column.type == 'real' else []) %}
            when cast({{ candidate }} as {{ column.type }}) = {{ value }} then {{ candidate }}
        {% endfor %} when true then cast(cast({{ value }} as double precision) as varchar(65535)) end
    {# A column's own collation could call different texts equal, or clash with another's. #}
    {% elif column.type.startswith('character') %}collate({{ text }}, 'case_sensitive')
    {% else %}{{ text }}{% endif %}
{% endmacro %}

{# A float whose text would read back as another is not sent either. #}
{% macro redshift__scalar_is_not_json(column) %}
    {% if column.type in ('real', 'double precision') %}
        {% set value = 'cast(' ~ column.sql ~ ' as double precision)' %}
        case when abs({{ value }}) < cast('Infinity' as double precision)
            then cast(cast({{ value }} as varchar(65535)) as double precision) <> {{ value }} else {{ value }} is not null end
    {% elif column.kind in ('date', 'timestamp', 'instant') %}
        {{ "timezone('UTC', " ~ column.sql ~ ')' if column.kind == 'instant' else column.sql }}
            not between '0001-01-01' and '9999-12-31{{ '' if column.kind == 'date' else ' 23:59:59.999999' }}'
    {% endif %}
{% endmacro %}

{# A key at a time, as one call goes only five deep. #}
{% macro redshift__json_field(json, path) %}
    {{ 'json_extract_path_text(' * path | length }}{{ json }}{% for key in path %}, {{ dbt_retl.quoted(key) }}, true){% endfor %}
{% endmacro %}

{# A query sets memory aside by the declared widths, so the package's own short words get short columns. #}
{% macro redshift__create_table(name, create, lookup, rows) %}
    {{ return([modules.re.sub('\\b(state_id|plan_id|run_id|change_id|op|status|attempt_digest) varchar[(]65535[)]', '\\1 varchar(256)', create)
        ~ (' sortkey (' ~ lookup ~ ')' if lookup else '')]) }}
{% endmacro %}

{# `sysdate` has no zone, so in most zones one hour of the year would be out of order. #}
{% macro redshift__commit_statement(sql) %}
    {% do dbt_retl.despite_collisions(dbt_retl.redshift_transaction, {'setting': "timezone to 'UTC'", 'sql': sql}) %}
{% endmacro %}

{# The first `commit` ends a transaction that has failed, or that a read began under `autocommit: false`. #}
{% macro redshift_transaction(write) %}
    {% for statement in ('commit', 'begin', 'set local ' ~ write.setting, write.sql, 'commit') %}
        {% do adapter.execute(statement) %}
    {% endfor %}
{% endmacro %}

{# All that differs between warehouses. The defaults stand here, and the rest in one file for each warehouse. #}

{# This warehouse's own macro, or the default. `adapter.dispatch` would prefer a project's macro that happens to have the name. #}
{% macro dispatch(name) %}{{ return(dbt_retl[target.type ~ '__' ~ name] or dbt_retl['default__' ~ name]) }}{% endmacro %}

{# Column types, and snippets of SQL that `snippet` fills in. An `id` is text that is only ever compared for equality.
   A warehouse that runs on many machines also has `hash`, which makes an integer of a text. #}
{% macro dialect() %}{{ return(dbt_retl.dispatch('dialect')()) }}{% endmacro %}
{% macro default__dialect() %}
    {{ return({
        'text': 'text', 'id': 'text', 'int': 'bigint', 'bool': 'boolean', 'instant': 'timestamptz',
        'now': 'current_timestamp', 'catches_errors': false, 'trim': 'trim({0}, {1})', 'concat': 'concat({0})', 'between_parts': ', ',
        'json_string': 'cast(to_json({0}) as text)', 'json_differs': '{0} <> {1}', 'sha256': 'sha256({0})', 'md5': 'md5({0})',
        'bytes': 'octet_length({0})', 'position': 'strpos({0}, {1})', 'bytewise': '{0}',
        'comma_list': "string_agg({0}, ',' order by {1})", 'list_item': "split_part({0}, ',', cast({1} as integer))",
        'replace_all': 'regexp_replace({0}, {1}, {2})', 'find': 'regexp_substr({0}, {1})', 'compose': 'normalize({0}, NFC)', 'first_group': '\\1',
        'member': '{0}.{1}', 'is_struct': '{0} is not null',
        'create_schema': 'create schema if not exists {0}', 'create_view': 'create or replace view {0} as {1}',
        'create_marker': 'create sequence if not exists {0}', 'cascade': '', 'once': '', 'inline': '', 'tuning': '', 'take_turn': '',
    }) }}
{% endmacro %}

{% macro default__text_literal(text) %}{{ return("'" ~ text.replace("'", "''") ~ "'") }}{% endmacro %}

{# For where a backslash escapes. BigQuery takes neither a doubled quote nor a bare line break. #}
{% macro backslash_literal(text, quote='\\x27') %}
    {{ return("'" ~ text.replace('\\', '\\\\').replace("'", quote).replace('\n', '\\n').replace('\r', '\\r') ~ "'") }}
{% endmacro %}

{% macro snippet(name, a='', b='', c='', d='') %}{{ return(dbt_retl.dialect()[name].format(a, b, c, d)) }}{% endmacro %}

{# A node's columns as {name, type, kind}, with the members of nested ones. `identifier` is the stored name, where `name` differs. #}
{% macro columns_of(node) %}{{ return(dbt_retl.dispatch('columns_of')(node)) }}{% endmacro %}
{% macro default__columns_of(node) %}{{ return([]) }}{% endmacro %}

{# The rows of one of the dialect's catalog queries. It gets the `name_parts` of a node, and its schema as SQL. #}
{% macro catalog(query, node) %}
    {% set database, schema, table = dbt_retl.name_parts(node) %}
    {{ return(dbt_retl.fetch(dbt_retl.snippet(query, database, dbt_retl.quoted(schema), dbt_retl.quoted(table), node['relation_name'].rsplit('.', 1)[0]))) }}
{% endmacro %}

{# Names of the tables and views in a node's schema, in lower case. dbt's own cache misses what a hook made. #}
{% macro relations_in(node) %}{{ return(dbt_retl.dispatch('relations_in')(node)) }}{% endmacro %}
{% macro default__relations_in(node) %}
    {% if 'relations' in dbt_retl.dialect() %}
        {{ return(dbt_retl.catalog('relations', node) | map(attribute='name') | map('lower') | list) }}
    {% endif %}
    {% set schema = api.Relation.create(database=node['database'], schema=node['schema']) %}
    {{ return(adapter.list_relations_without_caching(schema) | map(attribute='identifier') | map('lower') | list) }}
{% endmacro %}

{# A node's database as SQL, and its schema and name as the catalog has them. #}
{% macro name_parts(node) %}{{ return(dbt_retl.dispatch('name_parts')(node)) }}{% endmacro %}
{% macro default__name_parts(node) %}{{ return([dbt_retl.quoted(node['database']), node['schema'], node['alias']]) }}{% endmacro %}

{# The value at a path of keys in JSON text, as text. #}
{% macro json_field(json, path) %}{{ return(dbt_retl.dispatch('json_field')(json, path) | trim) }}{% endmacro %}
{% macro default__json_field(json, path) %}{% endmacro %}

{% macro default__scalar_text(column) %}{% endmacro %}
{% macro default__scalar_is_not_json(column) %}{% endmacro %}

{# Runs and commits one statement. #}
{% macro commit_statement(sql) %}{% do dbt_retl.dispatch('commit_statement')(sql) %}{% endmacro %}
{% macro default__commit_statement(sql) %}{% do adapter.execute(sql) %}{% endmacro %}

{# Stores a plan's changes. Where SQL can catch an error (`catches_errors`), it stores that in their place. #}
{% macro default__store_diff(job) %}{% do dbt_retl.commit_statement(dbt_retl.insert_cursor_sql(job) ~ dbt_retl.insert_changes_sql(job)) %}{% endmacro %}

{# Makes a job's model safe for a query to read. #}
{% macro default__prepare_model(job) %}{% endmacro %}

{# The statements that make a permanent table with its first `rows`, and do nothing if it is there. #}
{% macro create_table(name, table, rows) %}
    {% set columns = [] %}
    {% for column, kind in table.columns.items() %}
        {% do columns.append(column ~ ' ' ~ dbt_retl.dialect()[kind] ~ (dbt_retl.dialect().get('plain', '') if kind in ('text', 'id') else '')) %}
    {% endfor %}
    {% set create = 'create table if not exists ' ~ dbt_retl.stored(name) ~ ' (' ~ columns | join(', ') ~ ')' %}
    {{ return(dbt_retl.dispatch('create_table')(name, create, table.lookup, rows)) }}
{% endmacro %}
{% macro default__create_table(name, create, lookup, rows) %}
    {% set table = dbt_retl.stored(name) %}
    {{ return([create] + (['insert into ' ~ table ~ ' select * from (' ~ rows ~ ') as copied where not exists (select 1 from ' ~ table ~ ')'] if rows else [])) }}
{% endmacro %}

{# A time as on Postgres: with a T, and no zeros at the end of its fraction. #}
{% macro shortest_time(text) -%}
    replace(regexp_replace(regexp_replace({{ text }}, '([.][0-9]*[1-9])0+$', {{ dbt_retl.quoted(dbt_retl.dialect().first_group) }}), '[.]0+$', ''), ' ', 'T')
{%- endmacro %}

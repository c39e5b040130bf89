{# A column as a mapping uses it: SQL for its plain `text` and its `json`, both null for null. #}
{% macro column_value(column, hashed=false, normalize=false) %}
    {% set text = dbt_retl.text_of(dict(column, is_key=true) if hashed else column) %}
    {% set text = dbt_retl.normalized(text, normalize) if normalize else text %}
    {% set text = dbt_retl.snippet('sha256', text) if hashed else text %}
    {% set rule = normalize if normalize is string and normalize != 'lower' else none %}
    {% set needs_no_escapes = hashed or (column.kind in ('date', 'timestamp', 'instant', 'binary') and not normalize) %}
    {{ return({
        'column': column,
        'kind': 'text' if hashed or normalize else column.kind,
        'form': ('hashed' if hashed else 'clear') ~ (', normalized' if normalize else '') ~ (' as ' ~ rule if rule else ''),
        'rule': rule,
        'text': text,
        'json': "'\"' || " ~ text ~ " || '\"'" if needs_no_escapes else dbt_retl.snippet('json_string', text) if normalize or column.kind == 'text' else text,
    }) }}
{% endmacro %}

{% macro constant_value(value) %}
    {% set kind = 'unknown' if value is none else 'boolean' if value is boolean else 'integer' if value is integer
        else 'number' if value is number else 'text' if value is string else 'json' %}
    {{ return({'kind': kind, 'json': dbt_retl.quoted(dbt_retl.as_json(value))}) }}
{% endmacro %}

{#
    A column's exact text: JSON for the kind `json`, UTC with Z for an instant. A list or struct is put together from
    its members, as no warehouse's own JSON keeps every digit, instant and byte. `native` says that here it does.
#}
{% macro text_of(column) %}
    {% set members = [] if column.native else dbt_retl.members_of(column) %}
    {% if not members %}
        {{ return(dbt_retl.dispatch('scalar_text')(column) | trim) }}
    {% elif column.fields %}
        {% set fields = {} %}
        {% for member in members %}
            {% do fields.update({member.name: dbt_retl.column_value(member)}) %}
        {% endfor %}
        {{ return('case when ' ~ dbt_retl.snippet('is_struct', column.sql) ~ ' then '
            ~ (dbt_retl.array_json(fields.values()) if column.type.startswith('TUPLE') else dbt_retl.object_json(fields)) ~ ' end') }}
    {% endif %}
    {% set item = 'coalesce(' ~ dbt_retl.column_value(members[0]).json ~ ", 'null')" %}
    {% set label = dbt_retl.snippet('json_string', dbt_retl.text_of(members[1])) if column.key else none %}
    {{ return(dbt_retl.snippet('map_json' if label else 'list_json', column.sql, members[0].alias, item, label)) }}
{% endmacro %}

{# The values inside a struct (`fields`), list (`item`) or map (`item` and `key`), each with its SQL. #}
{% macro members_of(column) %}
    {% set members, depth = [], column.get('depth', 0) + 1 %}
    {% for field in column.fields or [] %}
        {% set subscript = loop.index if column.type.startswith('TUPLE') else dbt_retl.quoted(field.name) %}
        {% do members.append(dict(field, depth=depth, sql=dbt_retl.snippet('member', column.sql, adapter.quote(field.name), subscript, loop.index))) %}
    {% endfor %}
    {% for part, name, place in (('item', 'value', 2), ('key', 'key', 1)) if column[part] %}
        {% set alias = 'item_' ~ depth %}
        {% set sql = dbt_retl.snippet('member', alias, name, "'" ~ name ~ "'", place) if column.key else alias %}
        {% do members.append(dict(column[part], depth=depth, alias=alias, sql=sql)) %}
    {% endfor %}
    {{ return(members) }}
{% endmacro %}

{# A test for what JSON cannot hold, at any depth, or nothing for a type that has no such values. #}
{% macro is_not_json(column) %}
    {% set members, tests = dbt_retl.members_of(column), [] %}
    {% for member in members %}
        {% do tests.append(dbt_retl.is_not_json(member)) %}
    {% else %}
        {{ return('' if column.kind in ('text', 'integer', 'boolean', 'binary') else dbt_retl.dispatch('scalar_is_not_json')(column) | trim) }}
    {% endfor %}
    {% set test = tests | select | join(' or ') %}
    {% set items = 'map_entries(' ~ column.sql ~ ')' if column.key else column.sql %}
    {{ return('' if not test else '(' ~ test ~ ')' if column.fields else dbt_retl.snippet('any_item', items, members[0].alias, test)) }}
{% endmacro %}

{# JSON text with sorted keys, which the diff can compare as text. #}
{% macro object_json(fields) %}
    {% set parts, ordered = [], fields | dictsort(true) %}
    {% set first_may_go = ordered and ordered[0][1].skip_nulls %}
    {% for name, field in ordered %}
        {% set label = dbt_retl.quoted((',' if first_may_go or not loop.first else '') ~ dbt_retl.as_json(name) ~ ':') %}
        {% do parts.extend(['coalesce(' ~ label ~ ' || ' ~ field.json ~ ", '')"] if field.skip_nulls else [label, 'coalesce(' ~ field.json ~ ", 'null')"]) %}
    {% endfor %}
    {{ return(dbt_retl.joined(["'{'"] + (['substring(' ~ dbt_retl.joined(parts) ~ ', 2)'] if first_may_go else parts) + ["'}'"])) }}
{% endmacro %}

{% macro array_json(values) %}('[' || coalesce({{ values | map(attribute='json') | join(", 'null') || ',' || coalesce(") }}, 'null') || ']'){% endmacro %}

{% macro key_text(values) %}{{ return(values[0].text if values | length == 1 else dbt_retl.array_json(values)) }}{% endmacro %}

{# Texts, none of them null, as one. A function of Postgres takes at most 100 arguments. #}
{% macro joined(parts) -%}
    ({% for some in parts | batch(100) %}{{ dbt_retl.snippet('concat', some | join(dbt_retl.dialect().between_parts)) ~ (' || ' if not loop.last else '') }}{% endfor %})
{%- endmacro %}

{% macro trimmed(text) %}{{ dbt_retl.snippet('trim', text, dbt_retl.quoted(' \t\r\n')) }}{% endmacro %}

{% macro folded(text) %}lower({{ dbt_retl.trimmed(text) }}){% endmacro %}

{# Each mapped field at any depth, with its `path`. #}
{% macro leaves(fields, path=[]) %}
    {% set found = [] %}
    {% for name, field in fields.items() %}
        {% do found.extend(dbt_retl.leaves(field.inner, path + [name]) if 'inner' in field else [dict(field, path=path + [name])]) %}
    {% endfor %}
    {{ return(found) }}
{% endmacro %}

{# The parts of a block that shape the diff. It reports unknown keys and what prevents SQL; the runner checks the rest. #}
{% macro parse_block(sync, written, problems) %}
    {% set block = dbt_retl.known_keys(written, [
        'name', 'destination', 'object', 'mode', 'primary_key', 'match', 'fields', 'exclude', 'hash', 'require_tests', 'identifiers',
        'on_remove', 'send', 'cursor', 'schema_changes', 'max_deletes', 'max_blanks', 'max_renames', 'max_updates',
        'max_failed', 'read_first', 'after', 'enabled', 'trigger', 'post_run', 'options', 'where', 'renamed_from', 'accept'], problems) %}
    {% set modes = dbt_retl.modes() %}
    {% set name = dbt_retl.one_of('mode', block.get('mode', 'upsert'), modes | list, problems) %}
    {% set mode = dict(modes.get(name, modes.upsert), name=name) %}
    {% do mode.update(on_remove=dbt_retl.one_of('on_remove', block.on_remove, ['clear'], problems)) if 'on_remove' in block else none %}
    {% for key in ['primary_key'] + (['fields'] if mode.writes else []) if key not in block or (key == 'primary_key' and not block[key]) %}
        {% do problems.append('`' ~ key ~ '` is required. Add it.') %}
    {% endfor %}
    {% if not dbt_retl.is_sync_name(sync.name) %}
        {% do problems.append('a sync name has at most 54 letters, digits and underscores. Set such a `name`.') %}
    {% endif %}
    {% set sends_all = block.get('fields') is string and dbt_retl.keyword(block.fields) == 'all' %}
    {% set spec = {
        'object': block.get('object', '') | string,
        'mode': mode,
        'match': {},
        'fields': {} if sends_all else dbt_retl.parse_fields(block.get('fields'), problems),
        'sends_all': sends_all,
        'cursor': block.get('cursor'),
        'where': block.where | string if 'where' in block else none,
        'accept': block.accept | string if 'accept' in block else none,
        'waits_for_columns': dbt_retl.keyword(block.get('schema_changes', 'ignore')) == 'ignore',
    } %}
    {% do spec.fields.update(dbt_retl.parse_fields(block.get('identifiers'), problems)) %}
    {% for key in ('primary_key', 'exclude', 'hash') %}
        {% do spec.update({key: dbt_retl.as_list(block.get(key))}) %}
    {% endfor %}
    {% for part in dbt_retl.as_list(block.get('match')) or spec.primary_key %}
        {% set source = dbt_retl.parse_source(part, ['column', 'field', 'hash', 'normalize'], problems) %}
        {% do spec.match.update({source.get('field', source.get('column')) | string: source}) %}
    {% endfor %}
    {% for key in ('max_deletes', 'max_blanks', 'max_renames', 'max_updates') if key in block %}
        {% do spec.update({key: (block[key] | string).replace(' ', '')}) %}
        {% if not modules.re.search('^([0-9]+|[0-9]+([.][0-9]+)?%)$', spec[key]) %}
            {% do problems.append('`' ~ key ~ "` is '" ~ block[key] ~ "'. Write a count such as 500 or a percentage such as 5%.") %}
        {% endif %}
    {% endfor %}
    {{ return(spec) }}
{% endmacro %}

{#
    What each mode does with a row that is new, has changed, or has left the model. `writes` if it sends fields.
    `kind` is what its state means: a sync can switch freely among the modes of one kind.
#}
{% macro modes() %}
    {{ return({
        'upsert':       {'on_new': 'insert',   'on_change': 'update',   'on_remove': none,     'writes': true,  'kind': 'records'},
        'mirror':       {'on_new': 'insert',   'on_change': 'update',   'on_remove': 'delete', 'writes': true,  'kind': 'records'},
        'update_only':  {'on_new': 'update',   'on_change': 'update',   'on_remove': none,     'writes': true,  'kind': 'records'},
        'append_only':  {'on_new': 'insert',   'on_change': 'insert',   'on_remove': none,     'writes': true,  'kind': 'append_only', 'events': true},
        'delete_only':  {'on_new': 'remember', 'on_change': 'remember', 'on_remove': 'delete', 'writes': false, 'kind': 'delete_only'},
        'archive':      {'on_new': 'delete',   'on_change': 'remember', 'on_remove': 'forget', 'writes': false, 'kind': 'archive', 'erases': true},
        'full_refresh': {'on_new': 'insert',   'on_change': 'insert',   'on_remove': 'drop',   'writes': true,  'kind': 'records', 'rewrites': true},
    }) }}
{% endmacro %}

{# The name becomes part of relation names, which Postgres cuts at 63 characters. #}
{% macro is_sync_name(name) %}
    {{ return(true if modules.re.search('^[A-Za-z_][A-Za-z0-9_]{0,53}$', name) else false) }}
{% endmacro %}

{% macro parse_fields(written, problems) %}
    {% set fields = {} %}
    {% for name in (written if written is mapping else dbt_retl.as_list(written)) %}
        {% do fields.update({name | string: dbt_retl.parse_source(name if written is not mapping or written[name] is none else written[name],
            ['column', 'value', 'variable', 'object', 'hash', 'normalize', 'skip_nulls', 'set_if_empty', 'lookup'], problems, name)}) %}
    {% endfor %}
    {{ return(fields) }}
{% endmacro %}

{# Where a field's value comes from. With no source named, it is the column of the field's name. #}
{% macro parse_source(written, keys, problems, name=none) %}
    {% if written is not mapping %}
        {{ return({'column': written}) }}
    {% endif %}
    {% set source = dict({'column': name or dbt_retl.by_keyword(written).get('field')}, **dbt_retl.known_keys(written, keys, problems)) %}
    {% do source.update(value=source.get('value')) if 'value' in dbt_retl.by_keyword(written) else none %}
    {% do source.update(object=dbt_retl.parse_fields(source.object, problems)) if 'object' in source else none %}
    {# The hook must never store in clear what the block may have meant to hide. #}
    {% if 'hash' in source and ('value' in source or 'object' in source) %}
        {% do problems.append("the field '" ~ name ~ "' has `hash`, which only a `column` takes. Move it there.") %}
    {% endif %}
    {% set flag = dbt_retl.as_flag(source.get('normalize', false)) %}
    {% set rule = dbt_retl.one_of('`normalize` rule', source.normalize, dbt_retl.normalization_rules() | list, problems) if flag is none else flag %}
    {{ return(dict(source, normalize=rule, skip_nulls=dbt_retl.as_flag(source.get('skip_nulls')))) }}
{% endmacro %}

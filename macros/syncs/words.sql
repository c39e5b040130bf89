{% macro keyword(text) %}
    {{ return((text | string | lower).replace('-', ' ').split() | join('_')) }}
{% endmacro %}

{% macro by_keyword(mapping) %}
    {% set keyed = {} %}
    {% for key, value in mapping.items() %}
        {% do keyed.update({dbt_retl.keyword(key): value}) %}
    {% endfor %}
    {{ return(keyed) }}
{% endmacro %}

{% macro as_list(value) %}
    {{ return([] if value is none else value if value is sequence and value is not string and value is not mapping else [value]) }}
{% endmacro %}

{# The spellings that the runner takes for a boolean. Anything else gives none, and the runner refuses it. #}
{% macro as_flag(value) %}
    {% set word = value | string | trim | lower %}
    {{ return(true if word in ('true', 't', 'yes', 'y', 'on', '1', '1.0') else false if word in ('false', 'f', 'no', 'n', 'off', '0', '0.0') else none) }}
{% endmacro %}

{# It suggests the choice that shares most letters with the word, if one is close. #}
{% macro unknown_word(what, word, choices) %}
    {% set letters, best = set(word | string | lower | list), namespace(score=0.6, hint='') %}
    {% for choice in choices %}
        {% set theirs = set(choice | lower | list) %}
        {% set score = letters.intersection(theirs) | length / letters.union(theirs) | length - (word | string | length - choice | length) | abs / 20 %}
        {% if score > best.score %}
            {% set best.score = score %}
            {% set best.hint = "Did you mean '" ~ choice ~ "'? " %}
        {% endif %}
    {% endfor %}
    {{ return('unknown ' ~ what ~ " '" ~ word ~ "'. " ~ best.hint ~ 'Choose from: ' ~ choices | join(', ') ~ '.') }}
{% endmacro %}

{% macro one_of(what, value, choices, problems) %}
    {% set word = dbt_retl.keyword(value) %}
    {% do problems.append(dbt_retl.unknown_word(what, value, choices)) if word not in choices else none %}
    {{ return(word) }}
{% endmacro %}

{# The mapping with its keys as keywords and its empty values left out. #}
{% macro known_keys(mapping, keys, problems) %}
    {% set known = {} %}
    {% for key, value in mapping.items() %}
        {% set word = dbt_retl.one_of('key', key, keys, problems) %}
        {% do known.update({} if value is none else {word: value}) %}
    {% endfor %}
    {{ return(known) }}
{% endmacro %}

{# JSON as the manifest holds the value, spelled as dbt 1 does it: the diff compares this text, and dbt 2's differs. #}
{% macro as_json(value, problems=[], depth=0) %}
    {% if value is string and not modules.re.search('[^ -~]', value) %}
        {{ return(tojson(value)) }}
    {% elif value is string %}
        {% set text = namespace(json=tojson(value)) %}
        {% for character in modules.re.findall('[^ -~]', text.json) %}
            {% set text.json = text.json.replace(character, dbt_retl.json_escape(character)) %}
        {% endfor %}
        {{ return(text.json) }}
    {% elif value is none or value is boolean or value is number %}
        {{ return(modules.re.sub('e([-+])([0-9])$', 'e\\g<1>0\\2', tojson(value)) if value is float else tojson(value)) }}
    {% elif depth >= 16 %}
        {{ return(problems.append('the block is nested more than 16 levels deep. Flatten it.') or 'null') }}
    {% elif value is not mapping and value is not sequence %}
        {{ return(tojson(value.isoformat() if value.isoformat is defined else value | string)) }}
    {% endif %}
    {% set parts = [] %}
    {% for key in value %}
        {% do problems.append('YAML read a key such as `on` or `NO` as a boolean. Put it in quotes.') if value is mapping and key is boolean else none %}
        {% do parts.append((key | string, dbt_retl.as_json(key | string) ~ ': ' ~ dbt_retl.as_json(value[key], problems, depth + 1))
            if value is mapping else (loop.index, dbt_retl.as_json(key, problems, depth + 1))) %}
    {% endfor %}
    {{ return(('{%s}' if value is mapping else '[%s]') % (parts | sort(case_sensitive=true, attribute='0') | map('last') | join(', '))) }}
{% endmacro %}

{# Jinja has no `ord`, so the character's code comes from its UTF-8 bytes. #}
{% macro json_escape(character) %}
    {% set bytes, digits, code = (character | urlencode | lower).split('%')[1:], '0123456789abcdef', namespace(point=0) %}
    {% for byte in bytes %}
        {% set bits = [7, 5, 4, 3][bytes | length - 1] if loop.first else 6 %}
        {% set code.point = code.point * 64 + (digits.find(byte[0]) * 16 + digits.find(byte[1])) % 2 ** bits %}
    {% endfor %}
    {% set above = code.point - 65536 %}
    {%- for unit in ([code.point] if above < 0 else [55296 + above // 1024, 56320 + above % 1024]) -%}
        {% set code.text = (code.text or '') ~ '\\u' ~ digits[unit // 4096] ~ digits[unit // 256 % 16] ~ digits[unit // 16 % 16] ~ digits[unit % 16] %}
    {% endfor %}
    {{ return(code.text) }}
{% endmacro %}

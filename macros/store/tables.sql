{# The tables of format 2, which docs/architecture.md explains. Each has its `columns` by kind, and a `lookup` to be searched by. #}
{% macro tables(only=none) %}
    {% set tables = {} %}
    {% for name, lookup, columns in (
        ('builds', none, 'target node_id subject invocation_id status recorded_at:instant'),
        ('plan_events', 'sync_name, planned_at', 'sync_name:id state_id:id plan_id:id planned_at:instant recorded_at:instant invocation_id model
            relation target cloud_job_id cloud_context blocked_by blocked held_by held inserts:int updates:int deletes:int invalid:int changes:int widest:int
            max_refused:int schema_changes block record_identity changed_keys rekeyed:bool accept
            field_kinds model_columns waiting_columns saw_event:int saw_open_run:bool case_insensitive:bool cursor_value cursor_shape'),
        ('plan_changes', 'plan_id, seq', 'seq:int attempts:int written_version:int tried_at:instant present:bool in_doubt:bool key_contested:bool
            state_id:id plan_id:id op record_key primary_key match_value old_keys previous_match change_id destination_id receipt error
            fields previous_fields saved_fields'),
        ('run_events', 'state_id, event_number', 'sync_name:id state_id:id event recorded_at:instant
            run_id plan_id:id claimed:bool status triggered_by started_at:instant finished_at:instant inserted:int updated:int deleted:int
            rejected:int invalid:int skipped:int parked:int pending:int not_found:int unchanged:int awaiting:int error
            event_number:int version:int sent_plan_id:id sent_run_id is_open:bool starts_after:int merged_through:int first_load_through:int
            first_plan_id:id unmerged_plans unmerged_rows:int merged_at:instant trimmed_at:instant resend_through:int contested_through:int
            case_insensitive:bool account settings_digest record_identity accept target relation model_columns cursor_value cursor_shape cursor_plan_id:id
            has_started:bool approved_plan_id:id field_kinds expects_records:bool undone_run_id'),
        ('run_outcomes', 'plan_id, block', 'version:int block:int first_seq:int last_seq:int attempts:int recorded_at:instant tried_at:instant
            done:bool changes_state:bool in_doubt:bool absent:bool unchanged:bool case_insensitive:bool state_id:id plan_id:id run_id op status error
            destination_id destination_ids receipt'),
        ('merged_records', 'state_id, version', 'version:int written_version:int attempts:int updated_at:instant tried_at:instant present:bool
            in_doubt:bool key_contested:bool state_id:id status record_key primary_key op run_id change_id attempt_digest error destination_id receipt
            match_value fields'),
        ('observed', 'state_id, run_id', 'recorded_at:instant state_id:id run_id kind change_id:id record_key primary_key destination_id field expected found'),
        ('notes', none, 'topic name value noted_at:instant'),
        ('leases', none, 'name token holder seconds:int renewed_at:instant'),
        ('format', none, 'version:int'),
    ) if only in (none, name) %}
        {% set kinds = {} %}
        {% for column in columns.split() %}
            {% do kinds.update({column.split(':')[0]: (column ~ ':text').split(':')[1]}) %}
        {% endfor %}
        {% do tables.update({name: {'columns': kinds, 'lookup': lookup}}) %}
    {% endfor %}
    {{ return(tables) }}
{% endmacro %}

{% macro private_views() %}
    {{ return(['sync_states', 'latest_plans', 'latest_runs', 'attempts', 'records', 'status']) }}
{% endmacro %}

{# What is in the package's schema, and the oldest and newest format there. They differ during a migration. #}
{% macro read_store() %}
    {% set there = dbt_retl.relations_in(graph['nodes']['model.dbt_retl.retl_runs']) %}
    {% set formats = dbt_retl.fetch('select version from ' ~ dbt_retl.stored('format')) | map(attribute='version') | map('int') | list
        if '_retl_format' in there else [] %}
    {% set missing = [] %}
    {% for name in dbt_retl.tables() | list + dbt_retl.private_views() if '_retl_' ~ name not in there %}
        {% do missing.append(name) %}
    {% endfor %}
    {{ return({'oldest': (formats or [0]) | min, 'newest': (formats or [0]) | max, 'missing': missing, 'is_ready': set(formats) | list == [2] and not missing}) }}
{% endmacro %}

{# Creates or migrates the tables. Returns why it cannot, if so. Every statement is safe to repeat. #}
{% macro prepare_store() %}
    {% set home = graph['nodes'].get('model.dbt_retl.retl_runs') %}
    {% if not home or home['config']['materialized'] == 'ephemeral' %}
        {{ return('the model retl_runs is disabled or ephemeral, and its schema is where plans are kept. Leave the models of dbt_retl as views.') }}
    {% elif dbt_retl.read_store().is_ready %}
        {{ return(none) }}
    {% endif %}
    {% set dialect, tables = dbt_retl.dialect(), dbt_retl.tables() %}
    {# Another command may have done it while this one waited for its turn. #}
    {% do adapter.execute(dialect.take_turn) if dialect.take_turn else none %}
    {% set store = dbt_retl.read_store() %}
    {% set lost = store.missing | select('in', tables) | list %}
    {% if store.is_ready %}
        {% do dbt_retl.run_ddl([]) %}
        {{ return(none) }}
    {% elif store.newest > 2 or (store.oldest == 2 and lost) %}
        {% do dbt_retl.run_ddl([]) %}
        {{ return('the tables in ' ~ home['schema'] ~ (' have format ' ~ store.newest ~ ', and this package knows up to 2. Nothing is planned. '
            ~ 'Upgrade dbt_retl in packages.yml and run `dbt deps`.' if store.newest > 2 else ' lack _retl_' ~ lost | join(', _retl_')
            ~ '. Nothing is planned. Restore what was dropped, or drop the other _retl_ tables too to start afresh.')) }}
    {% endif %}
    {% set has_schema = adapter.check_schema_exists(home['database'], home['schema']) %}
    {% set statements = [] if has_schema else [dbt_retl.snippet('create_schema', dbt_retl.store_schema(), api.Relation.create(schema=home['schema']))] %}
    {% set migration = dbt_retl.migration_from_1(store) if store.oldest == 1 else {'before': [], 'rows': {}, 'after': []} %}
    {% do statements.extend(migration.before) %}
    {% for name in ['merged_records'] + tables | reject('eq', 'merged_records') | list %}
        {% do statements.extend(dbt_retl.create_table(name, tables[name], migration.rows.get(name))) %}
    {% endfor %}
    {% for name, query in zip(dbt_retl.private_views(), [dbt_retl.sync_states_sql(), dbt_retl.latest_plans_sql(), dbt_retl.latest_runs_sql(),
        dbt_retl.attempts_sql(), dbt_retl.records_sql(none, dbt_retl.newest_attempts_sql(none)), dbt_retl.status_sql()]) %}
        {% do statements.append(dbt_retl.snippet('create_view', dbt_retl.stored(name), query)) %}
    {% endfor %}
    {# The marker is no table, so it outlives a clean-up that drops them, and tells that this is no first use. #}
    {% if not store.oldest and has_schema and dialect.find_marker and dbt_retl.catalog('find_marker', home) %}
        {% do statements.append('insert into ' ~ dbt_retl.stored('notes')
            ~ " (topic, name, value, noted_at) values ('store', 'dropped', '', " ~ dialect.now ~ ')') %}
    {% endif %}
    {% set done = [] if store.oldest else ['insert into ' ~ dbt_retl.stored('format') ~ ' (version) values (2)'] %}
    {% do dbt_retl.run_ddl((statements + done + [dbt_retl.snippet('create_marker', dbt_retl.stored('marker'))] + migration.after) | select | list) %}
    {{ return(none) }}
{% endmacro %}

{# On Postgres they all fall in the transaction that `take_turn` began. #}
{% macro run_ddl(statements) %}
    {% for statement in statements %}
        {% do adapter.execute(statement) if dbt_retl.dialect().take_turn else dbt_retl.commit_statement(statement) %}
    {% endfor %}
    {% do adapter.execute('commit') if dbt_retl.dialect().take_turn else none %}
{% endmacro %}

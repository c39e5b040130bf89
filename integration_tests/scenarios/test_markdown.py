"""`plan --output markdown`, read back through a Markdown parser."""

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dbt_retl_runner.output.markdown import MOST_CHARACTERS, code, table
from integration_tests.shop import BLOCK, people

MARKUP = "a|b \\| `c` ``d @team #1 [x](y) <img src=x> **z**\n# title"


def tables_of(markdown):
    """Each table's rows, with code spans in angle brackets. Fails on any markup but code and bold."""
    tables, row = [], None
    for token in MarkdownIt("commonmark").enable("table").parse(markdown):
        assert token.type != "html_block"
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append(row := [])
        elif token.type == "tr_close":
            row = None
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "code_inline", "strong_open", "strong_close"}
            if row is not None:
                row.append("".join(f"<{c.content}>" if c.type == "code_inline" else c.content for c in token.children))
    return tables


def test_a_comment_has_counts_fields_requests_and_samples_only_on_request(shop, receiver):
    shop.write("models/contacts.sql", "select *, length(plan) > 5 as long from raw.contacts")
    block = BLOCK | {"name": "contacts", "mode": "mirror", "max_deletes": 0, "options": {"batch_size": 4}}
    shop.sync(blocks=[block | {"fields": {"plan": "plan", "is|long": "long"}}])
    shop.rows(*people(12))
    shop.build()
    shop.retl("reset", "-s", "contacts", "--baseline")
    shop.rows((1, "user1@example.com", MARKUP), *people(10, "pro")[1:], people(11)[-1], (13, "new@example.com", "pro"))
    shop.build()
    shop.destination(base_url="{{ env_var('UNSET_URL') }}")

    comment = shop.retl("plan", "--output", "markdown", code=1).stdout
    assert tables_of(comment) == [
        [
            ["Sync", "Destination", "State", "Inserts", "Updates", "Deletes", "Invalid", "Requests"],
            ["<contacts>", "<api>", "held", "1", "10", "1", "0", "5"],
        ],
        [["Field", "Updates", "Share"], ["<plan>", "10", "100%"], ["<is|long>", "1", "10%"]],
    ]
    plan_id = shop.newest_plan("plan_id")[0]
    assert f"--approve {plan_id}" in comment
    assert "example.com" not in comment

    samples = tables_of(shop.retl("plan", "--output", "markdown", "--samples", "1", code=1).stdout)[2]
    assert samples[0] == ["Operation", "Key", "Field", "Old", "New"]
    assert ["delete", "<12>", "<email>", '<"user12@example.com">', ""] in samples
    assert ["insert", "<13>", "<email>", "", '<"new@example.com">'] in samples
    as_json = MARKUP.replace("\\", "\\\\").replace("\n", "\\n")
    assert ["<plan>", '<"free">', f'<"{as_json}">'] in [row[2:] for row in samples]

    assert receiver.requests == []
    shop.destination()
    shop.run("--approve", plan_id)
    assert len(receiver.requests) == 5


def test_every_destination_is_estimated_with_no_settings_and_a_large_plan_is_sampled(pg_shop):
    syncs = {
        "airtable": ({}, "2,100"),
        "braze": ({"object": "attributes"}, "280"),
        "file": ({}, "5"),
        "google_sheets": ({}, "5"),
        "http": ({"options": {"upsert": "PUT contacts/{email}"}}, "21,000"),
        "hubspot": ({}, "210"),
        "mparticle": ({"object": "user_attributes"}, "210"),
        "postgres": ({}, "5"),
        "salesforce": ({}, "1"),
        "slack": ({"mode": "append_only"}, "21,000"),
    }
    pg_shop.write("models/contacts.sql", "select *, id % 2 = 0 and plan = 'pro' as even from raw.contacts")
    blocks = [BLOCK | {"name": f"to_{type}", "destination": type} | block for type, (block, _) in syncs.items()]
    blocks.append(BLOCK | {"name": "events", "destination": "salesforce", "mode": "append_only"})
    pg_shop.sync(blocks=[*blocks, BLOCK | {"name": "wide", "fields": ["plan", "even"]}])
    destinations = {type: {"type": type, "targets": {}} for type in syncs}
    destinations["api"] = {"type": "http", "targets": {"prod": {"base_url": pg_shop.receiver.url}}}
    pg_shop.write("retl.yml", {"destinations": destinations})
    pg_shop.rows(*people(21_000))
    pg_shop.build()
    pg_shop.retl("reset", "-s", "wide", "--baseline")
    pg_shop.sql("update raw.contacts set plan = 'pro'")
    pg_shop.build()

    comment = pg_shop.retl("plan", "--output", "markdown", code=1).stdout
    summary, fields = tables_of(comment)
    expected = {f"<to_{type}>": requests for type, (_, requests) in syncs.items()}
    assert {row[0]: row[-1] for row in summary[1:]} == expected | {"<events>": "105", "<wide>": "210"}
    assert "in a sample of 1,909 of 21,000 updates" in comment
    assert [(row[0], row[2]) for row in fields[1:]] == [("<plan>", "100%"), ("<even>", "50%")]

    long = pg_shop.retl("plan", "--output", "markdown", "--samples", "1000", "-s", "to_file").stdout
    assert len(long) < MOST_CHARACTERS + 100
    assert long.endswith("|\n\nThe rest does not fit in a comment.\n")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("`|\\ *_<>[]()!#@&;~$a\n", min_size=1).filter(str.strip))
def test_any_text_stays_text_in_a_cell(text):
    markdown = "\n".join(table(["a", "b"], [[code(text), "end"]]))
    assert tables_of(markdown) == [[["a", "b"], ["<" + text.replace("\n", " ") + ">", "end"]]]

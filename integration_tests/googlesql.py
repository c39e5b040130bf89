"""ZetaSQL, the open analyzer and reference implementation of BigQuery's SQL, as a program with JSON in and out.

`check` resolves and type-checks jobs, given as their query configurations. `evaluate` runs queries of one text each.
"""

import json
import re
import sys

from google._upb._message import SetAllowOversizeProtos
from zetasql import types
from zetasql.api import Analyzer, CatalogBuilder, Parser, PreparedQuery

_STATEMENT = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^;'"])+""", re.DOTALL)
_OPENINGS = re.compile(r"\A(?:(?:begin|exception when error then)\s+)+")
_RELATION = re.compile(r"(?:`shop-\w+`\.)?`?\b(raw|shop|shop_retl|shop_moved|dev|dev_retl)\b`?\.`?(\w+)`?")
_ID = re.compile(r"[0-9a-f][0-9a-f-]{11,}")
_CATALOG = "INFORMATION_SCHEMA"
_CREATE = re.compile(r"create\s+(?:or replace\s+)?(temp\s+)?(?:table|view)\s+(?:if not exists\s+)?(\w+)")


class Checker:
    def __init__(self):
        self.language = types.LanguageOptions.maximum_features()
        self.language.product_mode = types.ProductMode.PRODUCT_EXTERNAL
        self.language.enabled_language_features.append(types.LanguageFeature.FEATURE_COLLATION_SUPPORT)
        self.language.supported_statement_kinds = []
        self.tables, self.analyzed = {}, {}

    def check(self, job):
        script = _RELATION.sub(r"\1__\2", re.sub(r"(?s)/\*.*?\*/", "", job["query"]))
        Parser(self.language).parse_script(script)
        for piece in _STATEMENT.findall(script):
            statement = _OPENINGS.sub("", piece.strip()).replace("@@error.message", "''")
            assert not statement.endswith("transaction"), "BigQuery cancels transactions that meet, and queues the rest"
            if created := _CREATE.match(statement):
                self._add(created[2], self._analyze(statement, job))
            elif statement.startswith(("select", "with", "insert", "update", "delete")) and _CATALOG not in statement:
                self._analyze(statement, job)

    def options(self, parameters=()):
        options = types.AnalyzerOptions(language_options=self.language)
        options.query_parameters = [
            types.AnalyzerOptions.QueryParameter(name=given["name"], type=_type(given["parameterType"]["type"]))
            for given in parameters
        ]
        return options

    def catalog(self):
        functions = types.ZetaSQLBuiltinFunctionOptions(language_options=self.language)
        catalog = CatalogBuilder("shop").with_builtin_functions(functions)
        for table in self.tables.values():
            catalog.add_table(table)
        return catalog.build()

    def _analyze(self, statement, job):
        """Analysis is slow, so statements that differ only in IDs get it once."""
        parameters = job.get("queryParameters", ())
        key = _ID.sub("", statement), *(given["parameterType"]["type"] for given in parameters)
        if key not in self.analyzed:
            self.analyzed[key] = Analyzer(self.options(parameters), self.catalog()).analyze_statement(statement)
        return self.analyzed[key]

    def _add(self, name, resolved):
        outputs = getattr(resolved, "output_column_list", None) or resolved.column_definition_list
        columns = [types.SimpleColumn(name=out.name, type=out.column.type, is_writable_column=True) for out in outputs]
        self.tables[name] = types.SimpleTable(name=name, column=columns)


def _type(name):
    return types.Type(type_kind=types.TypeKind[f"TYPE_{name}"])


def check(jobs):
    checker, refusals = Checker(), []
    for sql, job in {job["query"]: job for job in jobs}.items():
        try:
            checker.check(job)
        except Exception as error:
            refusals.append(f"{sql}\n\n{error}")
    if refusals:
        raise SystemExit("\n\n".join(refusals))


def evaluate(queries):
    checker, texts = Checker(), []
    for sql in queries:
        builder = PreparedQuery.builder().set_sql(sql).set_analyzer_options(checker.options())
        with builder.set_catalog(checker.catalog()).prepare() as query:
            texts.append(query.execute().content.table_data.row[0].cell[0].string_value)
    return texts


if __name__ == "__main__":
    # The syntax tree of a plan with nested values is deeper than protobuf reads by default.
    SetAllowOversizeProtos(True)
    json.dump({"check": check, "evaluate": evaluate}[sys.argv[1]](json.load(sys.stdin)), sys.stdout)

"""What comes with tokenrail, registered as a plugin's would be. Each is imported on first use."""

from tokenrail.registry.hooks import Register, hookimpl


@hookimpl
def register_grammar_backends(register: Register) -> None:
    register("native", "tokenrail.grammar.backends.native:NativeBackend")
    register("xgrammar", "tokenrail.grammar.backends.xgrammar:XGrammarBackend")
    register("outlines", "tokenrail.grammar.backends.outlines:OutlinesBackend")
    register("llguidance", "tokenrail.grammar.backends.llguidance:LLGuidanceBackend")


@hookimpl
def register_readers(register: Register) -> None:
    for suffix in (".jsonl", ".ndjson", ".json"):
        register(suffix, "tokenrail.batch.json_rows:read_json")
    for suffix in (".csv", ".tsv"):
        register(suffix, "tokenrail.batch.csv_records:read_csv")
    register(".parquet", "tokenrail.batch.parquet:read_parquet")
    register(".xlsx", "tokenrail.batch.workbooks:read_workbook")

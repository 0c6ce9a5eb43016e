"""What comes with tokenrail, registered as a plugin's would be. Each is imported on first use."""

from tokenrail.registry.hooks import ImportPath, Register, hookimpl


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


@hookimpl
def register_formats(register: Register) -> None:
    module = "tokenrail.grammar.schema.standard_formats"
    for name in (
        *("date", "time", "date-time", "duration", "email", "idn-email", "hostname"),
        *("idn-hostname", "uuid", "uri", "uri-reference", "iri", "iri-reference", "uri-template"),
        *("json-pointer", "relative-json-pointer", "regex"),
    ):
        register(name, ImportPath(f"{module}:{name.upper().replace('-', '_')}"))
    register("ipv4", ImportPath(f"{module}:IPV4_ADDRESS"))
    register("ipv6", ImportPath(f"{module}:IPV6_ADDRESS"))


@hookimpl
def register_models(register: Register) -> None:
    register("local", "tokenrail.models.local.model:LocalModel")
    register("openai", "tokenrail.models.remote.served:ServedModel")

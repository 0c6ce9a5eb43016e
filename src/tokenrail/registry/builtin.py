"""What comes with tokenrail, registered as a plugin's would be. Each is imported on first use."""

from tokenrail.registry.hooks import ImportPath, Register, hookimpl

TABLE_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "tokenrail.batch.json_rows:read_json"),
    **dict.fromkeys((".csv", ".tsv"), "tokenrail.batch.csv_records:read_csv"),
    ".parquet": "tokenrail.batch.parquet:read_parquet",
    ".xlsx": "tokenrail.batch.workbooks:read_workbook",
}
DOCUMENT_READERS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "tokenrail.documents.plain:read_plain"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "tokenrail.documents.html:read_html"),
    ".pdf": "tokenrail.documents.pdf:read_pdf",
    **dict.fromkeys((".docx", ".docm"), "tokenrail.documents.word:read_word"),
}


@hookimpl
def register_grammar_backends(register: Register) -> None:
    register("native", "tokenrail.grammar.backends.native:NativeBackend")
    register("xgrammar", "tokenrail.grammar.backends.xgrammar:XGrammarBackend")
    register("outlines", "tokenrail.grammar.backends.outlines:OutlinesBackend")
    register("llguidance", "tokenrail.grammar.backends.llguidance:LLGuidanceBackend")


@hookimpl
def register_readers(register: Register) -> None:
    for suffix, reader in (TABLE_READERS | DOCUMENT_READERS).items():
        register(suffix, reader)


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

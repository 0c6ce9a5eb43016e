"""The grammar back ends that come with tokenrail."""

from tokenrail.registry.hooks import Register, hookimpl


@hookimpl
def register_grammar_backends(register: Register) -> None:
    register("native", "tokenrail.grammar.backends.native:NativeBackend")
    register("xgrammar", "tokenrail.grammar.backends.xgrammar:XGrammarBackend")
    register("outlines", "tokenrail.grammar.backends.outlines:OutlinesBackend")
    register("llguidance", "tokenrail.grammar.backends.llguidance:LLGuidanceBackend")

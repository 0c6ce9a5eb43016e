"""Context-free grammars: GBNF and Lark text to expressions, and expressions to symbols."""

"""JSON Schema to a symbol of the parser.

`document` reads the schema, `logic` flattens its combinators into alternatives, `shapes` merges
each alternative's keywords, and `frames` walks a JSON text through the shapes. Each works only as
far as an output goes, so a large schema reaches its first mask as soon as a small one.
"""

"""The byte parser that every constraint runs on: lexemes, symbols, positions and endings."""

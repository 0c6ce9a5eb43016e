"""Regular languages over code points, as automata that are built only as far as they are used."""

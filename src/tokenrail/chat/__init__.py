"""How a model converses: its family, what its template shows, and its syntax of tool calls."""

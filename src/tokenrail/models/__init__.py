"""What answers queries: a model in this process, one behind a server, or a plugin's."""

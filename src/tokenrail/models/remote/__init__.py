"""Models that run elsewhere: behind a server, or in a plugin's code."""

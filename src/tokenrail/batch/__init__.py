"""A file of prompts to a file of results."""

"""A model that is loaded in this process, behind its engine."""

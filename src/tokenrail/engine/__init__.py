"""The scheduler and the step."""

"""What to ask a model about one item, and the driver that keeps many items under way."""

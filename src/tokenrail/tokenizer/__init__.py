"""Text to ids and bytes."""

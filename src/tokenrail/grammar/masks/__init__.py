"""Parser state to token bitmask."""

"""The numbers, dates and times that a text mentions, with their spans. No model is involved."""

"""Generated documents with numbers and dates, in five locales."""

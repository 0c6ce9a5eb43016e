"""A source with its values marked, as the review page, the playground and a notebook show it."""

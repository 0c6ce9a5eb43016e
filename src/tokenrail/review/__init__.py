"""The review page: one HTML file in which a person checks and corrects records."""

from tokenrail.review.page import ReviewItem, write_review

__all__ = ["ReviewItem", "write_review"]

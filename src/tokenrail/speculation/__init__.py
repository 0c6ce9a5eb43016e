"""Drafters: tokens that join a pass before they are drawn. Forced tokens are certain drafts."""

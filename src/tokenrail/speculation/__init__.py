"""Drafters: tokens that join a pass before they are drawn."""

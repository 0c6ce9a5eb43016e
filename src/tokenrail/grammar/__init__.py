"""Constraint to matcher. docs/architecture.md explains how the parts fit."""

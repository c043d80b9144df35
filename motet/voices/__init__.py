"""Stores voices, and resolves a name to a voice."""

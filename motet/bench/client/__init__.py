"""Lean clients for each transport. Audio is stamped with the time in the callback that reads it."""

"""Turns the text that a caller wrote into segments to speak. It knows no model or engine."""

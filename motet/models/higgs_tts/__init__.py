"""Higgs Audio v3: a Qwen3 decoder writes delayed rows of codes for a codec that looks ahead."""

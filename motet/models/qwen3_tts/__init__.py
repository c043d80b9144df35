"""Qwen3-TTS at 12 Hz: a talker picks each frame's first code, and a small predictor the rest."""

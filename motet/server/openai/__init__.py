"""OpenAI's protocols: speech, voices, models and Realtime."""

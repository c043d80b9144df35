"""MOSS-TTS: a delay-pattern model with a text channel, and a codec made of transformers."""

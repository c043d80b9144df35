"""motet: a streaming text-to-speech server."""

"""Takes one request from text to encoded audio."""

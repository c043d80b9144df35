"""A request as a listener hears it: options, voices, text splitting, guards and audio formats."""

"""motet as a Python library: speech from a model with no server."""

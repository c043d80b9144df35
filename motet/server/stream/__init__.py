"""motet's own WebSocket protocol, which takes text piece by piece."""

"""What all WebSocket protocols share: the channel, and the life of a session."""

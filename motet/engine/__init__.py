"""The front end's side of the engine: its client, and the messages between the processes."""

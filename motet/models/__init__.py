"""The model interface, the layers that families share, and one folder per family."""

"""Everything that runs in the engine's process, which owns the device."""

"""Works on samples: formats, encoders, silence and reference clips."""

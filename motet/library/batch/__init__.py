"""`motet batch`: a file of rows in, a folder of audio files out."""

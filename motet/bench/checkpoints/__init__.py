"""Full-size checkpoints in the published layout, with random weights that never stop speaking.

They cost what the real ones cost to run, and need no download. Their audio is noise.
"""

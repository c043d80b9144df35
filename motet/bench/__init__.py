"""The load test, and full-size random checkpoints to run it on."""

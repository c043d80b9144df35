"""Each kernel in plain torch. These define the results, and run on any device."""

"""Two names that Pipecat imports from a package that the tests do without.

Pipecat resamples only when the pipeline's rate is not the service's. Both are 24 kHz here, and
calling either name would fail the test.
"""

Resampler = StreamResampler = None

"""What the programs for Cartesia's and ElevenLabs' clients share.

Each is run as `PROGRAM BASE_URL KEY SENTENCE...`. Importing a client takes seconds, so one program
runs all of that client's cases. It saves what each case received, and the test judges that.
"""

import json
import re
import sys
import wave
from pathlib import Path

BASE_URL, KEY, *SENTENCES = sys.argv[1:]
WS_URL = BASE_URL.replace("http", "ws", 1)
TEXT = " ".join(SENTENCES)
LONG_TEXT = "Nobody will hear the end of this answer, because the caller speaks up first. " * 20
RATE = 24_000
PATIENCE = 120
"""The clients give up after 3 to 10 s of silence, which a busy CPU may need."""


def tokens(text):
    """Cut the text as an LLM does: through words, and with each space before its word."""
    return re.findall(r" ?\S{1,4}", text)


def save(case, *, pcm=None, file=None, **facts):
    """Save raw 16-bit audio or an audio file as `CASE.audio`, and the facts as `CASE.json`."""
    if file is not None:
        Path(f"{case}.audio").write_bytes(file)
    if pcm is not None:
        with wave.open(f"{case}.audio", "wb") as writer:
            writer.setparams((1, 2, RATE, 0, "NONE", ""))
            writer.writeframes(pcm)
    Path(f"{case}.json").write_text(json.dumps(facts))

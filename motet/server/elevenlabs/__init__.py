"""ElevenLabs' text-to-speech API, translated to motet's."""

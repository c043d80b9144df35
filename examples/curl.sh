#!/bin/sh
# Speak a sentence into speech.mp3.

curl --fail-with-body "${MOTET_URL:-http://127.0.0.1:8000}/v1/audio/speech" \
  -H "Authorization: Bearer ${MOTET_API_KEY:-none}" \
  -H 'Content-Type: application/json' \
  -d '{"input": "Please remember to water the plants before you leave."}' \
  -o speech.mp3

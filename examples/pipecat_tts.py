"""Speak into speech.wav from a Pipecat pipeline. Needs `pip install 'pipecat-ai[openai]>=1.18'`."""

import asyncio
import os
import wave

from pipecat.frames.frames import EndFrame, TTSAudioRawFrame, TTSSpeakFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.tts import OpenAIRealtimeTTSService
from pipecat.workers.runner import WorkerRunner

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000").replace("http", "ws", 1)


class Recorder(FrameProcessor):
    """Stands where an agent has `transport.output()`."""

    def __init__(self, wav):
        super().__init__()
        self.wav = wav

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, TTSAudioRawFrame):
            self.wav.writeframes(frame.audio)
        await self.push_frame(frame, direction)


async def main():
    tts = OpenAIRealtimeTTSService(
        base_url=f"{url}/v1/realtime",
        api_key=os.environ.get("MOTET_API_KEY", "none"),
        stop_frame_timeout_s=30,  # Pipecat gives up on a sentence after 3 s, which a CPU may need
    )
    with wave.open("speech.wav", "wb") as wav:
        wav.setparams((1, 2, 24000, 0, "NONE", ""))
        worker = PipelineWorker(Pipeline([tts, Recorder(wav)]), enable_rtvi=False)
        text = "Please remember to water the plants before you leave."
        await worker.queue_frames([TTSSpeakFrame(text), EndFrame()])
        runner = WorkerRunner()
        await runner.add_workers(worker)
        await runner.run()


asyncio.run(main())

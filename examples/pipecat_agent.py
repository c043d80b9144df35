"""A Pipecat agent that answers a question into speech.wav, through Pipecat's Cartesia service.

Needs `pip install 'pipecat-ai[openai]>=1.19'`, and an LLM with OpenAI's API at LLM_URL. The service
streams the LLM's text to motet and gets word times back, so after an interruption the context holds
only the words that the caller heard.
"""

import asyncio
import os
import sys
import wave

from pipecat.frames.frames import EndFrame, LLMContextFrame, OutputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.services.cartesia.tts import CartesiaTTSService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

url = os.environ.get("MOTET_URL", "http://127.0.0.1:8000").replace("http", "ws", 1)


class WavOutput(BaseOutputTransport):
    """Stands where an agent has `transport.output()`."""

    def __init__(self, wav):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self.wav = wav

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_frame(self, frame):
        if isinstance(frame, OutputAudioRawFrame):
            self.wav.writeframes(frame.audio)
        return True


async def answer(question, wav):
    llm = OpenAILLMService(
        base_url=os.environ["LLM_URL"],
        api_key=os.environ.get("LLM_API_KEY", "none"),
        settings=OpenAILLMService.Settings(model=os.environ["LLM_MODEL"]),
    )
    tts = CartesiaTTSService(
        url=f"{url}/tts/websocket",
        api_key=os.environ.get("MOTET_API_KEY", "none"),
        settings=CartesiaTTSService.Settings(voice="default"),
        stop_frame_timeout_s=30,  # Pipecat ends a turn after 3 s of silence, which a CPU may need
    )
    context = LLMContext([{"role": "user", "content": question}])
    pipeline = Pipeline([llm, tts, WavOutput(wav), LLMAssistantAggregator(context)])
    worker = PipelineWorker(pipeline, enable_rtvi=False)
    await worker.queue_frames([LLMContextFrame(context), EndFrame()])
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    print("The caller heard:", context.messages[-1]["content"])


with wave.open("speech.wav", "wb") as wav:
    wav.setparams((1, 2, 24000, 0, "NONE", ""))
    asyncio.run(answer(sys.argv[1], wav))

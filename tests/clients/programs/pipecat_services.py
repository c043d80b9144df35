"""A Pipecat pipeline is fed token by token, is interrupted, and then speaks a second turn.

The pipeline is an agent's second half: the speech service, an output transport that plays in real
time, and the aggregator that tells the LLM what the caller heard.
"""

import asyncio
import time

import aiohttp
from cases import BASE_URL, KEY, PATIENCE, RATE, SENTENCES, TEXT, WS_URL, save, tokens
from loguru import logger
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.cartesia.tts import CartesiaHttpTTSService, CartesiaTTSService
from pipecat.services.elevenlabs.tts import ElevenLabsHttpTTSService, ElevenLabsTTSService
from pipecat.services.tts_service import TextAggregationMode
from pipecat.transports.base_output import BaseOutputTransport
from pipecat.transports.base_transport import TransportParams
from pipecat.workers.runner import WorkerRunner

BARGE_IN_SECONDS = 1.8


class HeadStart(FrameProcessor):
    """Delays the first turn, audio and words alike, until its first sentence has arrived.

    Pipecat times words by the wall clock, so it needs a server that is faster than playback. On a
    busy test machine the server is not.
    """

    def __init__(self):
        super().__init__()
        self._held, self._began, self._delay = [], None, None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, frames.InterruptionFrame):
            self._delay = 0
        if isinstance(frame, frames.SystemFrame) or direction != FrameDirection.DOWNSTREAM:
            await self.push_frame(frame, direction)
            return
        self._held.append(frame)
        if isinstance(frame, frames.TTSAudioRawFrame):
            self._began = self._began or time.monotonic_ns()
        if self._delay is None and isinstance(frame, frames.TTSTextFrame) and "." in frame.text:
            self._delay = time.monotonic_ns() - self._began
        while self._held and self._delay is not None:
            held = self._held.pop(0)
            held.pts = held.pts and held.pts + self._delay
            await self.push_frame(held)


class Loudspeaker(BaseOutputTransport):
    """Takes audio at the pace of a sound card, and keeps what it has played."""

    def __init__(self):
        super().__init__(TransportParams(audio_out_enabled=True, audio_out_end_silence_secs=0))
        self.played = b""
        self.barge_in = asyncio.Event()
        self._busy_until = 0.0

    async def start(self, frame):
        await super().start(frame)
        await self.set_transport_ready(frame)

    async def write_frame(self, frame):
        if isinstance(frame, frames.OutputAudioRawFrame):
            self.played += frame.audio
            if time.monotonic() > self._busy_until + 0.2:  # it had run dry
                self._busy_until = time.monotonic()
            self._busy_until += len(frame.audio) / 2 / RATE
            await asyncio.sleep(self._busy_until - time.monotonic())
            if len(self.played) >= 2 * RATE * BARGE_IN_SECONDS:
                self.barge_in.set()
        return True


def llm_turn(text):
    pieces = map(frames.LLMTextFrame, tokens(text))
    return [frames.LLMFullResponseStartFrame(), *pieces, frames.LLMFullResponseEndFrame()]


async def converse(case, service, **options):
    settings = service.Settings(voice="ada")
    tts = service(api_key=KEY, settings=settings, stop_frame_timeout_s=PATIENCE, **options)
    loudspeaker, aggregator = Loudspeaker(), LLMAssistantAggregator(LLMContext())
    pipeline = Pipeline([tts, HeadStart(), loudspeaker, aggregator])
    worker = PipelineWorker(pipeline, enable_rtvi=False)
    turns, errors = asyncio.Queue(), []
    aggregator.add_event_handler(
        "on_assistant_turn_stopped", lambda _, turn: turns.put_nowait(turn)
    )
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame))
    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())

    await worker.queue_frames(llm_turn(TEXT))
    await loudspeaker.barge_in.wait()
    await worker.queue_frame(frames.InterruptionFrame())
    recorded = (await turns.get()).content
    await asyncio.sleep(0.1)  # the frame that is playing ends
    save(f"{case}-interrupted", pcm=loudspeaker.played, recorded=recorded)

    loudspeaker.played = b""
    await worker.queue_frames(llm_turn(SENTENCES[-1]))
    recorded = (await turns.get()).content
    await worker.queue_frame(frames.EndFrame())
    await running
    assert not errors, errors
    save(f"{case}-next", pcm=loudspeaker.played, recorded=recorded)


async def main():
    logger.disable("pipecat")
    by_token = {"text_aggregation_mode": TextAggregationMode.TOKEN}
    await converse("cartesia", CartesiaTTSService, url=f"{WS_URL}/tts/websocket")
    await converse("cartesia-tokens", CartesiaTTSService, url=f"{WS_URL}/tts/websocket", **by_token)
    await converse("elevenlabs", ElevenLabsTTSService, url=WS_URL)
    await converse("elevenlabs-tokens", ElevenLabsTTSService, url=WS_URL, **by_token)
    async with aiohttp.ClientSession() as session:
        http = {"base_url": BASE_URL, "aiohttp_session": session}
        await converse("cartesia-http", CartesiaHttpTTSService, **http)
        await converse("elevenlabs-http", ElevenLabsHttpTTSService, **http)


asyncio.run(main())

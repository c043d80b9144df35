"""The steps of `motet check`, in order, and the report that they add up to."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import soundfile
import torch

from motet.check import kernels, machine, speaking
from motet.check.speaking import Take
from motet.engine.messages import Ready
from motet.engine.settings import Settings
from motet.errors import MotetError
from motet.library.asynchronous import AsyncSynthesizer
from motet.models import registry
from motet.models.source import Source

MOST_WORD_ERRORS = 0.15
"""Whisper mishears a few words of good speech, and most words of a broken model's."""


class Check:
    """Runs the steps once. `show` is given each line of the report as soon as it is known."""

    def __init__(self, settings: Settings, folder: Path, show: Callable[[str], None]) -> None:
        self.lines: list[str] = []
        self.failed = False
        self._settings = settings
        self._folder = folder
        self._show = show
        self._takes: dict[str, list[Take]] = {}  # by the way in which the voice was chosen
        self._sample_rate = 0
        self._started: tuple[Source, Ready] | None = None

    def run(self) -> None:
        """Run all steps. Kernels are compared after the engine has freed the GPU's memory."""
        for label, text in machine.describe().items():
            self._note(label, text)
        with self._step("Start"):
            asyncio.run(self._start_and_speak())
        if self._started:
            with self._step("Kernels"):
                self._compare_kernels(*self._started)
        if self._takes:
            with self._step("Words"):
                self._count_word_errors()
        self._note("Result", "FAILED" if self.failed else "passed")

    async def _start_and_speak(self) -> None:
        settings, defaults = dataclasses.asdict(self._settings), dataclasses.asdict(Settings())
        flags = (
            f"--{name.replace('_', '-')} {value}"
            for name, value in settings.items()
            if name != "model" and value != defaults[name]
        )
        self._note("Model", " ".join([self._settings.model, *flags]))
        async with AsyncSynthesizer(**settings) as synthesizer:
            source = registry.find(self._settings.model, self._settings.codec)
            self._started = source, synthesizer.engine_info
            self._note_engine(*self._started)
            capabilities = registry.prompter(source).capabilities
            self._sample_rate = capabilities.sample_rate
            for way in await speaking.ways_of(capabilities):
                with self._step(f"Speech, {way.name}"):
                    await self._speak(synthesizer, way)

    def _note_engine(self, source: Source, info: Ready) -> None:
        if source.folder.parent.name == "snapshots":  # This is the layout of the hub's cache.
            self._note("Revision", source.folder.name)
        self._note("Engine", f"{info.device}, {info.dtype}, the {info.kernels} kernels")
        memory = [f"{info.max_streams} streams", f"{info.kv_tokens:,} KV positions"]
        if info.memory_bytes:
            memory.append(f"{info.memory_bytes / 1e9:.1f} GB of GPU tensors")
        if info.offloaded:
            memory.append("the text embedding and any clip encoder on the host")
        self._note("Memory", ", ".join(memory))

    async def _speak(self, synthesizer: AsyncSynthesizer, way: speaking.Way) -> None:
        takes = []
        for number, request in enumerate(way.requests, start=1):
            takes.append(take := await speaking.speak(synthesizer, *request))
            name = "-".join([*way.name.split(), str(number), *filter(None, [take.voice])])
            path = self._folder / f"{name.replace('/', '-')}.wav"
            soundfile.write(path, take.wave, self._sample_rate)
        self._takes[way.name] = takes
        first_audio = await speaking.first_audio_seconds(synthesizer, *way.requests[0])
        audio_seconds = sum(len(take.wave) for take in takes) / self._sample_rate
        factor = sum(take.seconds_taken for take in takes) / max(audio_seconds, 0.01)
        text = f"first audio {first_audio * 1000:,.0f} ms, real-time factor {factor:.3f}"
        if factor > 1:
            text += " (too slow for a listener)"
        if cut := sum(not take.ended_by_itself for take in takes):
            text += f"; {cut} of {len(takes)} texts did not end, and were cut off"
        self._note(f"Speech, {way.name}", text, passed=not cut)

    def _compare_kernels(self, source: Source, info: Ready) -> None:
        if info.kernels == "torch":
            self._note("Kernels", "not run, because the plain torch kernels are the ones in use")
            return
        try:
            distances = kernels.compare(self._settings, source)
        except torch.OutOfMemoryError:
            self._note("Kernels", "not run, because the plain torch kernels need more GPU memory")
            return
        for distance in distances:
            text = f"{distance.value:.2g} from plain torch (at most {distance.tolerance:g})"
            self._note(f"Kernels, {distance.what}", text, distance.passed)

    def _count_word_errors(self) -> None:
        if not (find_spec("transformers") and find_spec("jiwer")):
            self._note("Words", "not run, because motet was installed without its [check] extra")
            return
        from transformers.utils import logging

        from motet.check.transcriber import MODEL, Transcriber

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            transcriber = Transcriber()
        except OSError:
            self._note("Words", f"not run, because {MODEL} is neither cached nor reachable")
            return
        for way, takes in self._takes.items():
            heard = transcriber.transcribe([take.wave for take in takes], self._sample_rate)
            rate = transcriber.word_error_rate([take.text for take in takes], heard)
            passed = rate <= MOST_WORD_ERRORS
            self._note(
                f"Words, {way}", f"{rate:.1%} errors (at most {MOST_WORD_ERRORS:.0%})", passed
            )
            if not passed:
                for text in heard:
                    self._note("  Whisper heard", f"{text[:100]!r}")

    @contextmanager
    def _step(self, label: str) -> Iterator[None]:
        """Report a step's failure and go on, since the report matters most when something broke."""
        try:
            yield
        except MotetError as error:
            self._note(label, str(error), passed=False)
        except Exception as error:
            self._note(label, f"{type(error).__name__}: {error}", passed=False)

    def _note(self, label: str, text: str, passed: bool = True) -> None:
        self.failed |= not passed
        self.lines.append(f"{label + ':':<29}{'' if passed else 'FAILED: '}{text}")
        self._show(self.lines[-1])

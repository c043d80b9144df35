"""Runs a model or a codec by hand, on the CPU, without the engine."""

from functools import cache

import torch

from motet.kernels.rows import MAX_CHUNK, UNENDED, Frames, Rows
from motet.models import registry
from motet.models.model import Batch
from motet.models.placement import Placement
from motet.models.slots import Slots


@cache
def load(checkpoint):
    """A golden checkpoint's prompter and `Loaded`."""
    source = checkpoint.source
    with torch.inference_mode():
        loaded = registry.module(source, "model").load(source, Placement(), Placement())
    return registry.prompter(source), loaded


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def admitted(model, job):
    """Slots in which `job` has slot 0."""
    slots = Slots(model.fields, 1, torch.device("cpu"))
    record = slots.blank()
    model.admit(record, job.prompt, job.sampling)
    slots.write(0, record)
    return slots


def _cache(model, positions):
    config = model.backbone.config
    return torch.full((config.layers, 1, *config.page_shape(positions)), torch.nan).unbind()


def _rows(positions):
    return Rows(slots=ints([0] * len(positions)), positions=ints(positions))


@torch.inference_mode()
def prompt_states(model, job):
    """The prompt's embeddings [rows, hidden], and its last hidden state after the norm [hidden]."""
    rows = _rows(list(range(len(job.prompt.rows))))
    embeds = model.embed(torch.from_numpy(job.prompt.rows), rows.slots, admitted(model, job))
    hidden = model.backbone(embeds, rows, _cache(model, len(embeds))).values
    return embeds, model.backbone.norm(hidden[-1:])[0]


@torch.inference_mode()
def generate(model, job):
    """The rows [steps, columns] and frames [frames, codebooks] of one job."""
    slots, feed = admitted(model, job), job.prompt.feed
    kv = _cache(model, len(job.prompt.rows) + job.max_steps)
    ids = torch.from_numpy(job.prompt.rows).roll(1, 0)  # the row that draws goes first
    positions = torch.arange(len(ids)).roll(1).tolist()
    rows, frames = [], []
    for step in range(job.max_steps):
        out = model.step(Batch(_rows(positions), ids, ints([0]), slots, kv))[0]
        row, codes, (has_frame, done, _) = out.split([model.columns, model.codebooks, 3])
        rows.append(row.tolist())
        frames += [codes.tolist()] if has_frame else []
        if done:
            break
        ids, positions = row[None].clone(), [positions[0] + 1]
        if feed:
            ids[0, 0] = feed[min(step, len(feed) - 1)]
    return ints(rows), ints(frames).view(-1, model.codebooks)


@torch.inference_mode()
def decode(codec, hop, streams, random):
    """The waveforms of several streams of codes, cut into chunks and batched at random."""
    state = torch.full((len(streams), codec.layout.size), torch.nan)
    flush = -(-codec.lag // hop)
    streams = [torch.as_tensor(codes).int() for codes in streams]
    padded = [torch.cat([codes, codes.new_zeros(flush, codes.shape[1])]) for codes in streams]
    fed, audio = [0] * len(streams), [[] for _ in streams]
    while unfinished := [s for s in range(len(streams)) if fed[s] < len(padded[s])]:
        entries = []
        for s in random.sample(unfinished, random.randint(1, len(unfinished))):
            count = min(random.choice([1, 1, 2, 3, 7, MAX_CHUNK]), len(padded[s]) - fed[s])
            total = len(streams[s]) if fed[s] + count > len(streams[s]) else UNENDED
            entries += [(s, fed[s] + i, i, count - 1 - i, total) for i in range(count)]
            fed[s] += count
        slots, positions, before, after, totals = ints(entries).T.contiguous()
        frames = Frames(
            slots=slots, positions=positions, before=before, after=after, totals=totals, state=state
        )
        codes = torch.stack([padded[s][position] for s, position, *_ in entries])
        for (s, *_), samples in zip(entries, codec.decode(codes, frames), strict=True):
            audio[s].append(samples)
    return [
        torch.cat(parts)[codec.lag : codec.lag + len(codes) * hop]
        for parts, codes in zip(audio, streams, strict=True)
    ]

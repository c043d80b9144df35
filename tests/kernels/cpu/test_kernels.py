"""Each compiled kernel beside its reference, for each instruction set that this machine can run."""

from functools import partial

import pytest
import torch

from motet.kernels.cpu import formats, matmul
from motet.kernels.cpu.compiled import compiled
from motet.kernels.cpu.jit import target
from motet.kernels.cpu.linear import CompiledLinear, Int8Linear
from motet.kernels.reference.attention import Attention, HeadNorm, rope_table
from motet.kernels.reference.conv import Snake
from motet.kernels.reference.embedding import Embedding
from motet.kernels.reference.linear import Linear
from motet.kernels.reference.sampler import Sampler
from motet.kernels.rows import UNENDED, Frames, Rows, StateLayout
from motet.kernels.suite import Kernels
from tests.kernels import batches
from tests.kernels.batches import error

pytestmark = pytest.mark.usefixtures("every_target")

CPU = torch.device("cpu")
COMPILED = compiled()
FLOAT32_ERROR = 2e-6
LINEAR_KINDS = {
    "plain": {},
    "norm": {"rms_eps": 1e-6},
    "swiglu": {"rms_eps": 1e-6, "activation": "swiglu"},
    "gelu": {"activation": "gelu"},
    "silu": {"activation": "silu"},
}
# Rows, columns and depth. They reach every tile, more than one task, and every kind of remainder.
LINEAR_SHAPES = [(1, 2, 3), (1, 530, 600), (2, 70, 131), (3, 12, 40), (11, 64, 256), (200, 98, 33)]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def check_linear(kind, rows, columns, depth, options, store, reference_weight=lambda w: w):
    weight, bias = store(torch.randn(columns, depth) / depth**0.5), torch.randn(columns)
    norm = torch.randn(depth) if "rms_eps" in options else None
    x = 3 * torch.randn(2 * rows, depth + 1)[::2, 1:]
    outputs = columns // 2 if options.get("activation") == "swiglu" else columns
    residual = torch.randn(2 * rows, outputs)[::2]
    ours = kind.build(weight, bias, norm, torch.float32, **options)
    twin = Linear.build(reference_weight(weight), bias, norm, torch.float32, **options)
    return max(error(ours(x, added), twin(x, added)) for added in (None, residual))


@pytest.mark.parametrize("kind", LINEAR_KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_linear_gives_the_float32_result(kind, dtype):
    for shape in LINEAR_SHAPES:
        found = check_linear(
            CompiledLinear, *shape, LINEAR_KINDS[kind], lambda weight: weight.to(dtype).float()
        )
        assert found < FLOAT32_ERROR, shape


@pytest.mark.parametrize("size", [1e-9, 0.02, 1e9])
def test_bfloat16_weights_of_any_size_stay_in_16_bits_and_others_do_not(size):
    weight = torch.randn(40, 40) * size
    small = formats.FLOAT16 if target.host().reads_float16 else formats.FLOAT32
    assert matmul.exact_format(weight.bfloat16().float()) is small
    assert matmul.exact_format(weight) is formats.FLOAT32


def rounded_to_int8(weight):
    blocks = weight.split(formats.BLOCK, dim=1)
    scales = [block.abs().amax(1, keepdim=True) / 127 for block in blocks]
    return torch.cat([(b / s).round() * s for b, s in zip(blocks, scales, strict=True)], dim=1)


@pytest.mark.parametrize("kind", LINEAR_KINDS)
def test_int8_loses_little_more_than_the_weights_rounding(kind):
    for shape in LINEAR_SHAPES:
        found = check_linear(Int8Linear, *shape, LINEAR_KINDS[kind], torch.clone, rounded_to_int8)
        assert found < 1e-4, shape


def test_int8_holds_outliers_zeros_and_the_largest_sums():
    weight, bias, x = torch.randn(68, 300) / 17, torch.randn(68), torch.randn(6, 300)
    weight[0], weight[1], x[4], x[5] = 0, -1, 0, -1
    x[1, 7], x[2] = 300, x[2] * 1e4
    for found, expected in zip(Int8Linear(weight, bias)(x), Linear(weight, bias)(x), strict=True):
        assert error(found, expected) < 0.01


@pytest.mark.parametrize("kind", [CompiledLinear, Int8Linear])
def test_a_row_gives_the_same_bits_in_any_batch_and_nan_stays_in_its_row(kind):
    layer = kind(torch.randn(200, 300), rms_eps=1e-6, activation="swiglu")
    x = torch.randn(13, 300)
    x[12, 5] = torch.nan
    together = layer(x)
    assert together[12].isnan().all()
    for rows in range(1, 13):
        assert torch.equal(layer(x[:rows]), together[:rows])


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_activations_are_exact_over_their_whole_range(activation):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e30, -200, 0, 200, 1e30])])
    found = CompiledLinear(torch.ones(1, 1), activation=activation)(x[:, None])
    expected = Linear(torch.ones(1, 1).double(), activation=activation)(x[:, None].double())
    torch.testing.assert_close(found[1:-5], expected.float()[1:-5], rtol=1e-6, atol=5e-7)
    torch.testing.assert_close(found[-5:], expected.float()[-5:])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page", "options"),
    [
        (4, 2, 128, 8, {"norm": True}),
        (3, 1, 12, 4, {"norm": True}),
        (2, 2, 70, 200, {}),
        (1, 1, 16, 41, {"window": 2}),
        (2, 1, 64, 160, {"window": 37, "rate": 3}),
    ],
)
def test_attention_matches_its_reference(heads, kv_heads, head_dim, page, options):
    """Both caches start as NaN. A small page is one of many, and a large one is a ring."""
    batches = [[(0, 40), (2, 1)], [(2, 2), (1, 1), (0, 33)], [(1, 1), (0, 1), (2, 1)]]
    rate, rope = options.get("rate", 1), rope_table(300, head_dim, 1e4, CPU)
    norm = HeadNorm(*torch.randn(2, head_dim), 1e-6) if options.get("norm") else None
    options = {**options, "norm": norm}
    ours, twin = (k(heads, kv_heads, rope, **options) for k in (COMPILED.attention, Attention))
    table = torch.randperm(60).int().view(3, -1) if page <= 8 else None
    cache = torch.full((60, 2, 2, page, kv_heads, head_dim), torch.nan)[:, 1]
    twin_cache, lengths = cache.clone(), [0, 0, 0]
    for batch in batches:
        entries = [(slot, lengths[slot] + i) for slot, length in batch for i in range(length)]
        for slot, length in batch:
            lengths[slot] += length
        slots, positions = map(ints, zip(*entries, strict=True))
        rows = Rows(slots=slots, positions=positions, table=table)
        qkv = torch.randn(len(entries) * rate, 5 + (heads + 2 * kv_heads) * head_dim)[:, 5:]
        assert error(ours(qkv, cache, rows), twin(qkv, twin_cache, rows)) < FLOAT32_ERROR
    torch.testing.assert_close(cache, twin_cache, equal_nan=True)


def check_streaming(build, channels, rate):
    """Stream 1 ends after 4 frames, and is then fed past its end."""
    # Each chunk is a slot, a first position and a length.
    batches = [[(1, 0, 1), (0, 0, 3)], [(0, 3, 1), (2, 0, 2), (1, 1, 2)], [(1, 3, 3), (0, 4, 1)]]
    results = []
    for kernels in (COMPILED, Kernels()):
        torch.manual_seed(1)
        layer = build(kernels, layout := StateLayout())
        state, outputs = torch.full((3, layout.size), torch.nan), []
        for chunks in batches:
            entries = [
                (slot, first + i, i, length - 1 - i, 4 if slot == 1 else UNENDED)
                for slot, first, length in chunks
                for i in range(length)
            ]
            names = ("slots", "positions", "before", "after", "totals")
            columns = dict(zip(names, ints(entries).T.contiguous(), strict=True))
            x = torch.randn(len(entries) * rate, channels)
            outputs += layer(x, Frames(**columns, state=state))
        results.append([output for output in outputs if output is not None])
    for found, expected in zip(*results, strict=True):
        assert error(found, expected) < FLOAT32_ERROR


@pytest.mark.parametrize(
    ("out", "taps", "channels", "rate", "options"),
    [
        (40, 3, 12, 1, {}),
        (2, 3, 2, 5, {"dilation": 9, "lag": 4}),  # The history is longer than a chunk.
        (6, 2, 41, 4, {"upsample": 3, "keep_raw": True, "lag": 1}),
        (12, 1, 12, 3, {"keep_raw": True}),
        (1, 7, 1, 8, {"fp32_out": True}),
        (96, 7, 96, 67, {"dilation": 3, "keep_raw": True}),
    ],
)
@pytest.mark.parametrize("has_snake", [False, True])
def test_conv_matches_its_reference(out, taps, channels, rate, options, has_snake):
    def build(kernels, layout):
        weight = torch.randn(out, taps, channels) / (taps * channels) ** 0.5
        snake = Snake(*torch.randn(2, out)) if has_snake else None
        conv = kernels.conv(layout, weight, torch.randn(out), rate=rate, snake=snake, **options)
        return lambda x, frames: conv(x, frames, x.flip(0) if out == channels else None)

    check_streaming(build, channels, rate)


def test_the_snake_is_exact_far_from_zero():
    x, snake = (
        torch.linspace(-3000, 3000, 9001)[:, None],
        Snake(torch.ones(1), torch.full([1], 1e6)),
    )
    conv = COMPILED.conv(StateLayout(), torch.ones(1, 1, 1), torch.zeros(1), rate=1, snake=snake)
    wave = (conv(x, None).out.double() - x) / 1e6
    torch.testing.assert_close(wave, x.double().sin().square(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("taps", "channels", "dilation"), [(7, 12, 1), (2, 70, 9)])
def test_depthwise_conv_matches_its_reference(taps, channels, dilation):
    def build(kernels, layout):
        weights = torch.randn(taps, channels), torch.randn(channels)
        layer = kernels.depthwise_conv(layout, *weights, rate=2, lag=3, dilation=dilation)
        return lambda x, frames: [layer(x, frames)]

    check_streaming(build, channels, 2)


@pytest.mark.parametrize("width", [2, 300])
def test_embedding_sums_the_ids_that_are_not_negative(width):
    tables = [torch.randn(size, width) for size in (5, 34, 2)]
    ids = ints([[9, 4, 33, 1], [9, -1, 0, -3], [9, -1, -1, -1], [9, 0, -1, 0]])[:, 1:]
    assert error(COMPILED.embedding(tables)(ids), Embedding(tables)(ids)) < FLOAT32_ERROR


def test_an_id_beyond_the_table_gives_nan_in_its_own_row_only():
    found = COMPILED.embedding([torch.ones(5, 3)])(ints([[4], [5], [1 << 30]]))
    assert found.sum(1).isnan().tolist() == [False, True, True]


# With 34 ids, the added row reaches those that are barred.
SETTINGS = [*batches.SETTINGS[:-1], (5.0, 30, 1.0, 1.0), batches.SETTINGS[-1]]
sampling_batch = partial(batches.batch_of, device=CPU)


@pytest.mark.parametrize(("vocab", "channels"), [(34, 3), (3072, 1)])
def test_the_sampler_chooses_what_its_reference_chooses(vocab, channels):
    sampling, rows = sampling_batch(SETTINGS * 20), len(SETTINGS) * 20
    logits = 2 * torch.randn(rows, channels, vocab + 3)[..., :vocab]
    logits[:, :, 3:9] = -torch.inf
    logits[::2] = logits[::2].round()  # This makes many ties, also of 0 with -0.
    logits[::3] -= 500
    seen = (torch.randn(rows, channels, vocab + 1) > 0).to(torch.uint8)[..., :vocab]
    found = COMPILED.sampler()(logits, sampling, 7, seen)
    assert torch.equal(found, Sampler()(logits, sampling, 7, seen))


def test_the_sampled_id_is_stored_and_embedded():
    sampling, logits, table = sampling_batch(SETTINGS[:2]), torch.randn(2, 34), torch.randn(34, 45)
    found, expected = torch.full((2, 2, 3), -1, dtype=torch.int32)
    embedded = COMPILED.sampler().and_embed(logits, sampling, 1, found[:, 1], table)
    assert torch.equal(embedded, Sampler().and_embed(logits, sampling, 1, expected[:, 1], table))
    assert torch.equal(found, expected)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_any_logits_give_a_valid_id(junk):
    sampling = sampling_batch([SETTINGS[2], (0, 0, 0, 0)])  # The spare slot's settings are zeros.
    ids = COMPILED.sampler()(torch.full((2, 1, 34), junk), sampling, 0)
    assert ((ids >= 0) & (ids < 34)).all()

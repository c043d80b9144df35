"""`Embedding` for CPUs."""

from torch import Tensor

from motet.kernels.cpu.jit.compiler import Floats, Int, Ints, Kernel
from motet.kernels.cpu.jit.language import Value, span, vectors, when
from motet.kernels.cpu.jit.program import empty, launch
from motet.kernels.reference.embedding import Embedding


class _Embed:
    ids: Ints
    ids_stride: Int
    tables: Int
    starts: Ints
    table: Floats
    entries: Int
    width: Int
    out: Floats


@Kernel
def embed(a: _Embed, row: Value) -> None:
    """Sum the embeddings of one row's ids. A negative id adds nothing.

    An id beyond the end of the joined tables gives NaN, which fails only its own stream.
    """
    out = a.out + row * a.width
    for part in vectors(a.width):
        out[part] = 0.0
    for column in span(a.tables):
        code = a.ids[row * a.ids_stride + column]
        entry = a.starts[column] + code
        with when((code >= 0) & (entry < a.entries)):
            for part in vectors(a.width):
                out[part] += (a.table + entry * a.width)[part]
        with when(entry >= a.entries):
            out[0] = float("nan")


class CompiledEmbedding(Embedding):
    def __call__(self, ids: Tensor) -> Tensor:
        entries, width = self.table.shape
        out = empty(len(ids), width)
        launch(
            embed,
            len(ids),
            ids=ids,
            ids_stride=ids.stride(0),
            tables=ids.shape[1],
            starts=self.starts,
            table=self.table,
            entries=entries,
            width=width,
            out=out,
        )
        return out

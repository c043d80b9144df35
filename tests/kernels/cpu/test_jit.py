"""The compiler's cache, the team of threads, and the replay of recorded launches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from motet.kernels.cpu.jit import compiler, target
from motet.kernels.cpu.jit.compiler import Floats, Int, Kernel
from motet.kernels.cpu.jit.language import Value, span
from motet.kernels.cpu.jit.program import CompiledReplay, empty, launch, team


class Arrays:
    x: Floats
    out: Floats
    count: Int


def reverse_and_add_one(a: Arrays, task: Value):
    """Each task reads what another one wrote in the launch before, so order matters."""
    a.out[task] = a.x[a.count - 1 - task] + 1.0


def count_calls(a: Arrays, task: Value):
    for _ in span(a.count):
        a.out[task] += 1.0


REVERSE, COUNT = Kernel(reverse_and_add_one), Kernel(count_calls)


def reverse(x, times=1, kernel=REVERSE):
    for _ in range(times):
        launch(kernel, len(x), x=x, out=(x := empty(len(x))), count=len(x))
    return x


def speaks_after_a_restart():
    """A new `Kernel` is not in memory, so it is read from the disk or compiled."""
    return reverse(torch.arange(3.0), kernel=Kernel(reverse_and_add_one)).tolist() == [3, 2, 1]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "motet/kernels"


def test_a_second_start_compiles_nothing(cache, monkeypatch):
    assert speaks_after_a_restart()
    assert cache.stat().st_mode & 0o077 == 0
    monkeypatch.setattr(compiler, "optimize", lambda *_: pytest.fail("it compiled again"))
    assert speaks_after_a_restart()


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:40], lambda data: data[:40] + bytes(8) + data[48:]],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_cache_is_mended(cache, damage):
    assert speaks_after_a_restart()
    (file,) = cache.iterdir()
    size = file.stat().st_size
    file.write_bytes(damage(file.read_bytes()))
    assert speaks_after_a_restart()
    assert file.stat().st_size == size


def test_a_cache_that_cannot_be_written_is_not_needed(cache):
    cache.parent.write_text("This file is where the folder should be.")
    assert speaks_after_a_restart()


def test_code_for_another_processor_is_not_taken_from_the_cache(cache, monkeypatch):
    assert speaks_after_a_restart()
    other = target.Target(target.host().triple, frozenset())
    if other == target.host():
        pytest.skip("this processor has only the basic instruction set")
    monkeypatch.setattr(target, "host", lambda: other)
    assert speaks_after_a_restart()
    assert len(list(cache.iterdir())) == 2


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("tasks", [1, 2, 7, 1000])
def test_each_task_runs_once(threads, tasks):
    team().resize(threads)
    out = torch.zeros(tasks)
    launch(COUNT, tasks, out=out, count=1000)
    assert out.tolist() == [1000] * tasks


@pytest.mark.parametrize("callers", [1, 2, 4])
def test_launches_run_in_order_however_many_threads_call(callers):
    def call(start):
        replay, x = CompiledReplay(), torch.arange(start, start + 64.0)
        return all(torch.equal(replay(reverse, x, 50), x + 50) for _ in range(100))

    with ThreadPoolExecutor(callers) as pool:
        assert all(pool.map(call, range(callers)))


def test_a_replay_runs_python_once_for_each_shape_and_reads_new_inputs():
    replay, calls = CompiledReplay(), []

    def function(x):
        calls.append(len(x))
        return reverse(x[1:], 3)

    inputs = [torch.randn(size) for size in (5, 9, 5, 9, 5)]
    results = [replay(function, x) for x in inputs]
    assert calls == [5, 9]
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, x[1:].flip(0) + 3)


def test_a_replay_refuses_an_operation_that_it_could_not_record():
    with pytest.raises(AssertionError, match="only kernels and views"):
        CompiledReplay()(lambda x: reverse(x * 2), torch.ones(4))

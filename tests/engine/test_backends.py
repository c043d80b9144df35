"""Which back end a machine gets. The machines are pretended: no test here needs a GPU."""

import logging
from types import SimpleNamespace

import pytest
import torch

from motet.engine.core import backends, nvidia, startup
from motet.engine.core.backends import Backend, choose_backend
from motet.engine.core.sizing import GB
from motet.engine.settings import Settings
from motet.errors import StartupError
from motet.kernels.suite import KernelError
from motet.models import registry
from tests.goldens import FIXTURES


@pytest.fixture
def gpu(monkeypatch):
    """An L4, as far as torch's queries tell. Tests change its fields."""
    card = SimpleNamespace(
        capability=(8, 9),
        free=23 * GB,
        total_memory=24 * GB,
        multi_processor_count=58,
        max_threads_per_multi_processor=1536,
        is_integrated=False,
        fraction=None,
    )
    answers = {
        "is_available": lambda: True,
        "get_device_capability": lambda _: card.capability,
        "get_device_properties": lambda _: card,
        "mem_get_info": lambda: (card.free, card.total_memory),
        "memory_reserved": lambda: 0,
        "set_per_process_memory_fraction": lambda share: setattr(card, "fraction", share),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(backends, "_try_the_gpu", lambda: None)
    monkeypatch.setattr(backends, "find_spec", lambda _: None)  # as if Triton were not installed
    return card


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(nvidia, "unusable_because", lambda: None)


@pytest.mark.parametrize(
    ("hip", "capability", "cause"),
    [("7.0", (11, 0), "ROCm"), (None, (7, 0), "Turing"), (None, (8, 9), "not installed")],
)
def test_a_gpu_that_triton_cannot_serve_falls_back_with_one_line(
    gpu, monkeypatch, caplog, hip, capability, cause
):
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu.capability = capability
    with caplog.at_level(logging.WARNING):
        backend = choose_backend(Settings())
    assert (backend.name, backend.device.type, backend.graphs) == ("torch", "cuda", False)
    (line,) = caplog.messages
    assert cause in line
    assert "plain torch kernels" in line


@pytest.mark.parametrize(
    "settings", [Settings(kernels="triton"), Settings(quantize="fp8"), Settings(attention="flash")]
)
def test_a_flag_that_needs_triton_is_refused_without_it(gpu, settings):
    with pytest.raises(StartupError, match=r"not installed\. --\w+ \w+ cannot work"):
        choose_backend(settings)


def test_asking_for_torch_gives_no_warning(gpu, caplog):
    assert choose_backend(Settings(kernels="torch")).name == "torch"
    assert not caplog.messages


def test_a_kernel_that_fails_at_start_up_falls_back(monkeypatch):
    class Failing(Backend):
        def claim_memory(self):
            raise KernelError("a kernel does not compile")

    settings, cpu = Settings(max_streams=1, kv_cache_tokens=64), torch.device("cpu")
    monkeypatch.setattr(backends, "GpuBackend", lambda *_: backends.CpuBackend(settings, cpu))
    source = registry.find(str(FIXTURES / "qwen3-tts/custom-0b6"))
    with torch.inference_mode():
        started = startup.start_engine(settings, [source], lambda: None, Failing(settings, cpu))
    assert started.ready.kernels == "cpu"


@pytest.mark.parametrize(
    ("capability", "dtype"), [((7, 5), torch.float32), ((8, 0), torch.bfloat16)]
)
def test_bfloat16_is_the_default_only_where_the_gpu_has_it(gpu, capability, dtype):
    gpu.capability = capability
    backend = choose_backend(Settings())
    assert backend.dtype == backend.codec_dtype == dtype


def test_a_budget_caps_torch_below_it_to_leave_room_for_the_driver(gpu):
    allowed = choose_backend(Settings(gpu_memory=6.5)).claim_memory()
    assert 5.3 * GB < allowed < 6.1 * GB
    assert gpu.fraction * gpu.total_memory == pytest.approx(allowed)


def test_an_integrated_gpu_may_use_the_page_cache(gpu, monkeypatch):
    gpu.is_integrated, gpu.free = True, 1 * GB
    meminfo = "MemFree:    976562 kB\nMemAvailable:   97656250 kB\n"
    monkeypatch.setattr(backends.Path, "read_text", lambda _: meminfo)
    assert choose_backend(Settings()).claim_memory() > 85 * GB


def test_a_published_model_that_cannot_fit_is_refused_by_its_name_alone(gpu):
    assert choose_backend(Settings(model="moss"))
    gpu.free = 11 * GB
    with pytest.raises(StartupError, match=r"MOSS-TTS-v1.5 take 16\.\d GB.*motet models"):
        choose_backend(Settings(model="moss"))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({}, "cpu"),
        ({"quantize": "int8", "dtype": "bfloat16"}, "cpu"),
        ({"kernels": "torch"}, "torch"),
        ({"dtype": "bfloat16"}, "torch"),
    ],
)
def test_a_cpu_gets_the_compiled_kernels_unless_a_setting_needs_torch(no_gpu, settings, name):
    assert choose_backend(Settings(**settings)).name == name


def test_int8_is_refused_beside_the_torch_kernels(no_gpu):
    with pytest.raises(StartupError, match="Leave out --kernels torch"):
        choose_backend(Settings(quantize="int8", kernels="torch"))


def test_a_cpu_without_the_extra_names_it(no_gpu, monkeypatch, caplog):
    monkeypatch.setattr(backends, "find_spec", lambda _: None)
    assert choose_backend(Settings()).name == "torch"
    assert "pip install '.[cpu]'" in caplog.text
    with pytest.raises(StartupError, match=r"int8 need the `cpu` extra"):
        choose_backend(Settings(quantize="int8"))


@pytest.mark.parametrize(("threads", "cores", "expected"), [(None, 3, 3), (None, 64, 8), (5, 3, 5)])
@torch.inference_mode()
def test_threads_follow_the_usable_cores_unless_they_are_set(monkeypatch, threads, cores, expected):
    used = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(startup, "usable_cores", lambda: cores)
    monkeypatch.setattr(backends.CpuBackend, "use_threads", lambda _, count: used.append(count))
    settings = Settings(device="cpu", threads=threads, max_streams=1)
    startup.start_engine(settings, [registry.find("demo", None)], lambda: None)
    assert used == [expected]


def test_auto_stays_on_the_cpu_of_a_mac(no_gpu, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_backend(Settings()).device.type == "cpu"
    assert choose_backend(Settings(device="mps")).device.type == "mps"


def test_a_missing_gpu_is_explained(no_gpu):
    with pytest.raises(StartupError, match=r"No CUDA GPU.*--device cpu"):
        choose_backend(Settings(device="cuda"))
    with pytest.raises(StartupError, match="--quantize fp8 needs --device cuda"):
        choose_backend(Settings(quantize="fp8"))


def test_auto_stops_beside_an_unusable_gpu_and_the_cpu_can_still_be_named(no_gpu, monkeypatch):
    monkeypatch.setattr(nvidia, "unusable_because", lambda: "its driver is old.")
    with pytest.raises(StartupError, match=r"cannot be used: its driver is old\..*--device cpu"):
        choose_backend(Settings())
    assert choose_backend(Settings(device="cpu")).name == "cpu"


PCI = "sys/bus/pci/devices/0000:01:00.0"
ON_THE_BUS = {f"{PCI}/vendor": "0x10de\n", f"{PCI}/class": "0x030200\n"}


@pytest.mark.parametrize(
    ("files", "torch_cuda", "driver", "cause"),
    [
        ({}, "13.0", None, None),
        (ON_THE_BUS | {f"{PCI}/vendor": "0x8086\n"}, "13.0", None, None),
        (ON_THE_BUS, None, None, "built without CUDA"),
        (ON_THE_BUS, "13.0", None, "--gpus all"),
        ({"dev/nvidia0": ""}, "13.0", None, "LD_LIBRARY_PATH"),
        ({"dev/nvidia3": ""}, "13.0", (12, 4), "driver supports CUDA 12.4"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, "13.0", (13, 0), "nvidia-smi"),
    ],
)
def test_the_cause_of_an_unusable_gpu_is_named(
    tmp_path, monkeypatch, files, torch_cuda, driver, cause
):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(nvidia, "driver_cuda_version", lambda: driver)
    found = nvidia.unusable_because(tmp_path)
    assert cause in found if cause else found is None

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert nvidia.unusable_because(tmp_path) is None

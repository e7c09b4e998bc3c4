"""What the machine is good at."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import metadata
from typing import Any, cast

import torch

from harness.errors import InputError

DEVICE_VARIABLE = "EPSBOARD_DEVICE"


def best_device() -> torch.device:
    """The one that `choose_device` chose, else the fastest."""
    if chosen := os.environ.get(DEVICE_VARIABLE):
        return usable_device(chosen)
    return usable_device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")


def choose_device(name: str) -> None:
    """For `--device`: from now on this process, and those that it starts, work there."""
    device = usable_device(name)
    os.environ[DEVICE_VARIABLE] = name
    if device.type == "cuda":
        torch.cuda.set_device(device)


def usable_device(name: torch.device | str) -> torch.device:
    """Under torchrun, a bare `cuda` is this process's own card."""
    named = re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", str(name).strip().lower())
    if not named:
        raise InputError(f"unknown device {str(name)!r}; choose from cpu, mps, cuda and cuda:N")
    kind, number = named.groups()
    if kind == "cpu":
        return torch.device(kind)
    count = torch.get_device_module(kind).device_count()
    if number is None and kind == "cuda" and count:
        number = os.environ.get("LOCAL_RANK") or torch.cuda.current_device()
    if int(number or 0) >= count:
        raise InputError(f"there is no device {kind}:{number or 0}: torch finds {count} of that kind here")
    return torch.device(kind, int(number or 0))


def fast_dtype(device: torch.device) -> torch.dtype:
    """A 16-bit type where the hardware computes in it, else float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    native = device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """Until it has freed a larger block, glibc unmaps every batch and pays page faults for the next."""
    torch.empty(31 * 2**20, dtype=torch.uint8)


def out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError, which Windows words in its own way.
    worded = isinstance(error, RuntimeError) and any(
        words in str(error)
        for words in ("out of memory", "can't allocate memory", "not enough memory", "bad allocation", "bad_alloc")
    )
    return worded or isinstance(error, MemoryError | torch.OutOfMemoryError)


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Make a card the current one, on which graphs are captured and a model's own `.cuda()` puts tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, TF32 and oneDNN's implicit bfloat16, whatever the caller has set.

    torch has an old and a new set of switches, and refuses to read the old where the two disagree. So both are set.
    """
    cudnn, mkldnn = cast(Any, torch.backends.cudnn), cast(Any, torch.backends.mkldnn)
    switches = (cudnn, cudnn.conv, torch.backends.cuda.matmul, mkldnn.matmul, mkldnn.conv)
    dtype, before = torch.get_default_dtype(), [switch.fp32_precision for switch in switches]
    matmul, tf32 = "highest", True  # as torch starts, and as they stay for a caller who sets the new switches
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        tf32 = cudnn.allow_tf32

    def put(dtype: torch.dtype, matmul: str, tf32: bool, precisions: list[str]) -> None:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(matmul)
        cudnn.allow_tf32 = tf32
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    try:
        put(torch.float32, "highest", False, ["ieee"] * len(switches))
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        put(dtype, matmul, tf32, before)


@contextmanager
def autotuning(enabled: bool) -> Iterator[None]:
    """cuDNN times its kernels for each new shape, which pays in training but not for an attack's shrinking batches."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _name(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    known: dict[str, str] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch does not know the name
    threads = torch.get_num_threads()
    return f"{known.get('cpu_name') or platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def environment(device: torch.device) -> dict[str, str]:
    installed = next(iter(metadata.distributions(name="epsboard")), None)
    return {
        "epsboard": installed.version if installed else "checkout",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "hardware": _name(device),
    }

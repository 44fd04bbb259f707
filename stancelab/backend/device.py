"""The device that models run on, its precision and its memory."""

import logging
import os
from typing import Literal

import psutil
import torch
from torch import Tensor

from stancelab.utils.errors import InputError

logger = logging.getLogger(__name__)

DEVICE_VARIABLE = "STANCELAB_DEVICE"


def get_device() -> torch.device:
    """Return the device that `STANCELAB_DEVICE` names, or else the first available of CUDA, MPS and the CPU."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    available_types = [device_type for device_type, is_available in availability.items() if is_available]
    device_type = os.environ.get(DEVICE_VARIABLE) or available_types[0]
    if device_type not in available_types:
        raise InputError(f"{DEVICE_VARIABLE}={device_type} is not available. Choose {' or '.join(available_types)}.")
    return torch.device(device_type)


def get_device_kind() -> Literal["cpu", "gpu"]:
    """Return the key of the tables of batch sizes and memory limits."""
    return "cpu" if get_device().type == "cpu" else "gpu"


def describe_device() -> str:
    match get_device().type:
        case "cuda":
            return torch.cuda.get_device_name()
        case "mps":
            return "the Apple GPU (MPS)"
    return "the CPU"


def log_device(model_name: str, dtype: torch.dtype | None = None) -> None:
    precision = f" in {str(dtype).removeprefix('torch.')}" if dtype else ""
    logger.info(f"Running {model_name} on {describe_device()}{precision}.")


def get_total_memory() -> int:
    """Return the bytes of memory of the device."""
    match get_device().type:
        case "cuda":
            return int(torch.cuda.get_device_properties().total_memory)
        case "mps":
            return torch.mps.recommended_max_memory()
    return int(psutil.virtual_memory().total)


def get_free_memory() -> int:
    """Return the bytes that this process can still allocate on the device, within any per-process limit."""
    match get_device().type:
        case "cuda":
            free_bytes, total_bytes = torch.cuda.mem_get_info()
            process_limit = total_bytes * torch.cuda.get_per_process_memory_fraction()
            return int(min(free_bytes + torch.cuda.memory_reserved(), process_limit) - torch.cuda.memory_allocated())
        case "mps":  # It shares the host's memory.
            free_bytes = get_total_memory() - torch.mps.current_allocated_memory()
            return max(0, min(free_bytes, int(psutil.virtual_memory().available)))
    return int(psutil.virtual_memory().available)


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU multiplies bfloat16 natively."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_half_dtype() -> torch.dtype | None:
    """Return the 16-bit type of mixed precision, or None if the device computes in float32, as MPS does."""
    match get_device().type:
        case "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        case "cpu" if cpu_has_bfloat16():
            return torch.bfloat16
    return None


def autocast(enabled: bool) -> torch.autocast:
    """Return a context that multiplies in 16 bits, if `enabled` and the device supports it."""
    dtype = get_half_dtype()
    return torch.autocast(get_device().type, dtype, enabled=enabled and dtype is not None)


def copy_to_device(tensor: Tensor) -> Tensor:
    """Return the tensor on the device. MPS has no float64, so that becomes float32 on every device."""
    device = get_device()
    if tensor.dtype == torch.float64:
        tensor = tensor.float()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)  # It does not wait for the device's queued work.
    return tensor.to(device)

"""List the NVIDIA GPUs that a vLLM server may use, and select those that hold a model."""

import csv
import os
import subprocess
from typing import NamedTuple

MIB = 2**20
GIB = 2**30
WORKING_MEMORY_BYTES = 4 * GIB
"""The memory that each GPU needs beside its share of the weights: for activations, CUDA graphs and the KV cache."""

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,name,memory.total,memory.free", "--format=csv,noheader,nounits")
_QUERY_TIMEOUT_SECONDS = 30


class GPU(NamedTuple):
    """One GPU. `bus_index` is its index in nvidia-smi, which orders GPUs by PCI bus."""

    bus_index: str
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int


def list_gpus() -> list[GPU]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` allows. Unlike torch, nvidia-smi allocates no GPU memory.

    The list is empty if nvidia-smi is missing, or reports no memory sizes, as for MIG instances and unified memory.
    """
    try:
        output = subprocess.check_output(_QUERY, stderr=subprocess.DEVNULL, text=True, timeout=_QUERY_TIMEOUT_SECONDS)
        gpus = [
            GPU(index, uuid, name, int(total_mib) * MIB, int(free_mib) * MIB)
            for index, uuid, name, total_mib, free_mib in csv.reader(output.splitlines(), skipinitialspace=True)
        ]
    except OSError, subprocess.SubprocessError, ValueError:
        return []
    if (visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return [gpu for gpu in gpus if {gpu.bus_index, gpu.uuid} & set(visible_devices.replace(" ", "").split(","))]


def select_gpus(gpus: list[GPU], weight_bytes: int) -> list[GPU]:
    """Return the fewest GPUs that hold the weights, or else as many as possible, with the most free memory first.

    Their count is a power of two, because tensor parallelism must divide the model's attention heads.
    """
    gpus = sorted(gpus, key=lambda gpu: -gpu.free_bytes)
    count = 1
    while 2 * count <= len(gpus) and weight_bytes / count + WORKING_MEMORY_BYTES > gpus[count - 1].free_bytes:
        count *= 2
    return gpus[:count]


def describe_gpus(gpus: list[GPU]) -> str:
    """Return the name and the memory of each GPU. Without any, vLLM selects the device itself."""
    descriptions = (f"{gpu.name} ({gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB free)" for gpu in gpus)
    return ", ".join(descriptions) or "the device that vLLM selects"

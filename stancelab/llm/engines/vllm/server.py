"""Start a vLLM server on the loopback interface, and stop it however this process ends."""

import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stancelab.llm.engines.client import list_models
from stancelab.llm.engines.errors import ServerUnavailableError
from stancelab.llm.engines.redaction import redact_content
from stancelab.llm.engines.vllm.diagnosis import find_cause, find_remedy, is_context_too_long
from stancelab.llm.engines.vllm.gpus import describe_gpus
from stancelab.llm.engines.vllm.settings import VLLMSettings, format_options
from stancelab.llm.engines.vllm.sizing import AUTOMATIC_CONTEXT, CONTEXT_OPTION, Capacity, LaunchPlan, plan_launch
from stancelab.utils.errors import EngineError, describe_missing_extra

logger = logging.getLogger(__name__)

WATCHDOG_SCRIPT = Path(__file__).with_name("watchdog.py")
POLL_INTERVAL_SECONDS = 0.25
DEFAULT_CAPACITY = Capacity()


class ServerFailedError(EngineError):
    """A server that stancelab started has failed. `cause` is the error in its log."""

    def __init__(self, event: str, log_path: Path, api_key: str, remedy: str = "") -> None:
        self.log_path = log_path
        self.cause = find_cause(redact_content(log_path.read_bytes(), api_key).decode(errors="replace"))
        lines = f"The vLLM server {event}:", self.cause, remedy or find_remedy(self.cause), f"Its log is {log_path}"
        super().__init__("\n".join(filter(None, lines)))


@contextmanager
def run_server(
    llm: VLLMSettings, log_directory: Path, api_key: str = "", capacity: Capacity = DEFAULT_CAPACITY
) -> Generator[str]:
    """Yield the address of a ready server. It stops when the block ends, and its log is kept only after an error.

    If `capacity` exceeds the model's context or the memory, the server gets the longest context that they allow.
    """
    program = _find_program(llm.build_command_line(0, {})[0])
    if "torch" in sys.modules:  # After a training, its allocator still holds the GPU's memory.
        from stancelab.backend.memory import release_memory

        release_memory()
    plan = plan_launch(llm, capacity)
    with ExitStack() as stack:
        try:
            url = stack.enter_context(_run_process(program, llm, plan, log_directory, api_key))
        except ServerFailedError as error:
            if not (plan.options.get(CONTEXT_OPTION, "").isdigit() and is_context_too_long(error.cause)):
                raise
            error.log_path.unlink()
            logger.info(f"A context of {capacity.context_length:,} tokens exceeds the model's limit or the memory.")
            plan.options[CONTEXT_OPTION] = AUTOMATIC_CONTEXT
            url = stack.enter_context(_run_process(program, llm, plan, log_directory, api_key))
        yield url


@contextmanager
def _run_process(
    program: str, llm: VLLMSettings, plan: LaunchPlan, log_directory: Path, api_key: str
) -> Generator[str]:
    port = _find_free_port()
    command = [sys.executable, "-I", str(WATCHDOG_SCRIPT), program, *llm.build_command_line(port, plan.options)[1:]]
    log_path, url = log_directory / f"vllm-{port}.log", f"http://127.0.0.1:{port}/v1"
    logger.info(
        f"Starting vLLM for {llm.model} on {describe_gpus(plan.gpus)}, with "
        f"{shlex.join(format_options(plan.options)) or 'your options'}. Its log is {log_path}."
    )
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=_build_environment(plan), start_new_session=True
        ) as process,
    ):
        try:
            if not _wait_until_ready(process, url, api_key, llm.start_timeout):
                if process.poll() is not None:
                    raise _create_exit_error(process, "while starting", log_path, api_key)
                remedy = "If it was still downloading the model, run the command again, or raise start_timeout."
                event = f"exceeded start_timeout={llm.start_timeout:g} seconds"
                raise ServerFailedError(event, log_path, api_key, remedy)
            try:
                yield url
            except EngineError as error:
                if process.poll() is not None:
                    raise _create_exit_error(process, "during the job", log_path, api_key) from None
                error.add_note(f"The vLLM server's log is {log_path}")
                raise
            if process.poll() is not None:
                logger.warning(_create_exit_error(process, "during the job", log_path, api_key))
                return
        finally:
            process.communicate()  # Closing the pipe makes the watchdog stop the server.
            log_path.write_bytes(redact_content(log_path.read_bytes(), api_key))
    log_path.unlink()


def _create_exit_error(process: subprocess.Popen[bytes], phase: str, log_path: Path, api_key: str) -> EngineError:
    if process.returncode == -signal.SIGKILL:
        remedy = "The system does that when it runs out of RAM. Free some, or use a smaller model."
        return ServerFailedError(f"was killed {phase}", log_path, api_key, remedy)
    return ServerFailedError(f"exited {phase}", log_path, api_key)


def _build_environment(plan: LaunchPlan) -> dict[str, str]:
    environment = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **os.environ}
    environment.pop("OPENAI_API_KEY", None)
    if plan.gpus:
        environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.bus_index for gpu in plan.gpus)
    return environment


def _find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _find_program(name: str) -> str:
    """Return the path of the program `name`, preferring this interpreter's environment to the `PATH`."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if path := shutil.which(name, path=search_path):
        return path
    raise EngineError(
        f"Cannot start vLLM: there is no program {name!r}. {describe_missing_extra('vllm')} With ./dev, run "
        "./dev --vllm once. Alternatively, name the program with --vllm-command, or pass a running server's --base-url."
    )


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, api_key: str, timeout: float) -> bool:
    """Return True once the server responds, or False if it exits or `timeout` seconds pass first."""
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerUnavailableError):
            list_models(url, api_key, attempts=1)
            return True
        time.sleep(POLL_INTERVAL_SECONDS)
    return False

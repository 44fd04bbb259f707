"""The settings of the `vllm:` engine, and the command line that they describe."""

import shlex
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import Field, model_validator

from stancelab.llm.engines.http_engine import HTTPSettings
from stancelab.llm.settings import AFFECTS_REPLIES, RaySettings
from stancelab.utils.errors import InputError

DEFAULT_COMMAND = "vllm serve"
DEFAULT_CONCURRENCY = 64
SHORT_OPTIONS = ("-tp", "-pp", "-dp", "-q")
PERFORMANCE_OPTIONS = {
    *("model", "host", "port", "api-key", "hf-token", "download-dir", "load-format", "trust-remote-code"),
    *("tensor-parallel-size", "tp", "pipeline-parallel-size", "pp", "data-parallel-size", "dp"),
    *("gpu-memory-utilization", "kv-cache-memory-bytes", "swap-space", "cpu-offload-gb", "mm-processor-cache-gb"),
    *("max-num-seqs", "max-num-batched-tokens", "max-model-len", "limit-mm-per-prompt", "enforce-eager"),
    *("enable-prefix-caching", "no-enable-prefix-caching", "enable-chunked-prefill", "no-enable-chunked-prefill"),
    *("disable-log-stats", "enable-log-requests", "uvicorn-log-level", "disable-uvicorn-access-log"),
}
"""Launch options that affect the server's address, logging or speed, but not its replies."""


class VLLMSettings(RaySettings, HTTPSettings):
    vllm_command: str = Field(DEFAULT_COMMAND, description="Command that starts the server if there is no `base_url`.")
    vllm_args: str = Field("", repr=False, description="Additional arguments for that command.")
    thinking: Annotated[bool, AFFECTS_REPLIES] = Field(
        False, description="Let a thinking model reason before it answers."
    )

    @model_validator(mode="after")
    def _check_base_url_conflicts(self) -> Self:
        if self.base_url and (self.vllm_args or self.vllm_command != DEFAULT_COMMAND):
            raise ValueError(
                "base_url names a running server, so there is none to start with vllm_command or vllm_args"
            )
        if self.base_url and self.ray:
            raise ValueError("ray runs the model on a cluster's workers, so it takes no base_url")
        return self

    def with_ray(self, address: str | None) -> Self:
        return self if self.base_url else super().with_ray(address)

    def get_launch_options(self) -> list[list[str]]:
        """Return the launch options that can change a reply, sorted and normalized, for the engine's identity."""
        return sorted(option for option in self._parse_options() if option[0] not in PERFORMANCE_OPTIONS)

    def get_option_names(self) -> set[str]:
        """Return the options that the user has set. `--limit-mm-per-prompt.image` sets `limit-mm-per-prompt`."""
        return {name.partition(".")[0] for name, *_ in self._parse_options()}

    def build_command_line(self, port: int, options: Mapping[str, str]) -> list[str]:
        """Return the server's command line. The model and `port` fill `{model}` and `{port}`, or else are appended."""
        command, arguments = self._split_command()
        if "{model}" not in self.vllm_command:
            command += ["{model}"] if command[-1:] == ["serve"] else ["--model", "{model}"]
        command += ["--generation-config", "vllm", *format_options(options), *arguments, "--host", "127.0.0.1"]
        if "{port}" not in self.vllm_command:
            command += ["--port", "{port}"]
        return [argument.replace("{port}", str(port)).replace("{model}", self.model) for argument in command]

    def _parse_options(self) -> list[list[str]]:
        """Return each of the user's options as its name without dashes, followed by its values."""
        command, arguments = self._split_command()
        options: list[list[str]] = []
        for argument in command + arguments:
            if argument.startswith("--") or argument in SHORT_OPTIONS:
                name, *value = argument.lstrip("-").split("=", 1)
                options.append([name.replace("_", "-"), *value])
            elif options:
                options[-1].append(argument)
        return options

    def _split_command(self) -> tuple[list[str], list[str]]:
        try:
            return shlex.split(self.vllm_command), shlex.split(self.vllm_args)
        except ValueError as error:
            raise InputError(f"Cannot parse --vllm-command or --vllm-args: {error}.") from None


def format_options(options: Mapping[str, str]) -> list[str]:
    """Return the command-line arguments for `options`, whose names have no leading dashes."""
    return [argument for name, value in options.items() for argument in (f"--{name}", value)]

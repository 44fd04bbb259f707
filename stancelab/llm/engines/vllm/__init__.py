"""The `vllm:` engine, which starts a vLLM server or calls a running one."""

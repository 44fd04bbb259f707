"""A scripted loopback server of the OpenAI protocol, including the Batch API.

Run as a program, it replaces `vllm serve` in tests and serves the client benchmark.
"""

import argparse
import asyncio
import inspect
import json
import os
import threading
import time
from pathlib import Path

from aiohttp import web


def create_completion(text="Stance: favor", finish_reason="stop", logprobs=None, usage=(100, 10), **message_fields):
    """Return a chat completion. `logprobs` pairs each generated token with the log-probabilities at its position."""
    message = {"role": "assistant", "content": text, **message_fields}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    if logprobs:
        choice["logprobs"] = {
            "content": [
                {
                    "token": token,
                    "logprob": candidates[token],
                    "top_logprobs": [{"token": name, "logprob": logprob} for name, logprob in candidates.items()],
                }
                for token, candidates in logprobs
            ]
        }
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    return {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": counts}


def create_error(status, message="scripted", headers=None, **error_fields):
    return web.json_response({"error": {"message": message, **error_fields}}, status=status, headers=headers)


def get_prompt(body):
    content = body["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def get_token_limit(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def _join_lines(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


class Server:
    """Responds with `script(body)`: a reply's text, a completion or an error response. `script` may be async."""

    def __init__(self, script=None, models=None):
        self.script = script or (lambda body: "Stance: favor")
        self.models = models or {"m": "weights/m"}
        self.bodies = []
        self.responses = []
        self.request_times = []
        self.authorization_headers = set()
        self.active_count = 0
        self.files = {}
        self.batches = {}
        self.hold_batches = False
        self.lose_next_create_response = False
        self.should_expire = lambda body: False
        self.queue_limit = float("inf")
        self.queue_full_count = 0
        self.batch_rejection_status = None
        self.format_output = _join_lines

    def create_app(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_get("/v1/models", self.list_models)
        app.router.add_post("/v1/chat/completions", self.complete_chat)
        app.router.add_post("/v1/files", self.upload_file)
        app.router.add_get("/v1/files/{id}/content", self.download_file)
        app.router.add_post("/v1/batches", self.create_batch)
        app.router.add_get("/v1/batches", self.list_batches)
        app.router.add_get("/v1/batches/{id}", self.get_batch)
        return app

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self.runner = web.AppRunner(self.create_app(), shutdown_timeout=0.05, access_log=None)
        self.loop.run_until_complete(self.runner.setup())
        self.loop.run_until_complete(web.TCPSite(self.runner, "127.0.0.1", 0).start())
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}/v1"
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        return self

    def __exit__(self, *_):
        if self.thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self.loop).result()
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()

    async def _shut_down(self):
        await self.runner.cleanup()
        handlers = asyncio.all_tasks() - {asyncio.current_task()}
        for handler in handlers:
            handler.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)

    @property
    def prompts(self):
        return [get_prompt(body) for body in self.bodies]

    @property
    def billed_usages(self):
        """The prompt and the `usage` of each response that reported one."""
        contents = ((get_prompt(body), json.loads(response.text)) for body, response in self.responses)
        return [(prompt, content["usage"]) for prompt, content in contents if "usage" in content]

    def compute_bill(self, price_in, price_out):
        """Return the cost of all responses so far. Every token outside the prompt has the output price."""
        prompt_tokens = sum(usage["prompt_tokens"] for _, usage in self.billed_usages)
        total_tokens = sum(usage["total_tokens"] for _, usage in self.billed_usages)
        return (prompt_tokens * price_in + (total_tokens - prompt_tokens) * price_out) / 1e6

    def finish_batches(self):
        """Process every running batch, as a provider does while no client is waiting."""
        for batch in self.batches.values():
            if batch["status"] == "in_progress":
                asyncio.run_coroutine_threadsafe(self._process_batch(batch), self.loop).result()

    async def list_models(self, request):
        self.authorization_headers.add(request.headers.get("Authorization"))
        return web.json_response({"data": [{"id": name, "root": root} for name, root in self.models.items()]})

    async def run_script(self, body):
        self.bodies.append(body)
        self.request_times.append(time.monotonic())
        result = self.script(body)
        result = await result if inspect.isawaitable(result) else result
        result = create_completion(result) if isinstance(result, str) else result
        response = result if isinstance(result, web.Response) else web.json_response(result)
        self.responses.append((body, response))
        return response

    async def complete_chat(self, request):
        self.authorization_headers.add(request.headers.get("Authorization"))
        self.active_count += 1
        try:
            return await self.run_script(await request.json())
        finally:
            self.active_count -= 1

    def _store_file(self, lines):
        file_id = f"file-{len(self.files)}"
        self.files[file_id] = lines
        return file_id

    async def upload_file(self, request):
        content = (await request.post())["file"].file.read()
        return web.json_response({"id": self._store_file([json.loads(line) for line in content.splitlines()])})

    async def download_file(self, request):
        return web.Response(text=self.format_output(self.files[request.match_info["id"]]))

    async def create_batch(self, request):
        if self.batch_rejection_status:
            return create_error(self.batch_rejection_status, "The batch was rejected.")
        batch = {"id": f"batch-{len(self.batches)}", "status": "in_progress", **await request.json()}
        running_batches = [other for other in (*self.batches.values(), batch) if other["status"] == "in_progress"]
        queued_count = sum(len(self.files[other["input_file_id"]]) for other in running_batches)
        if queued_count > self.queue_limit or len(self.batches) < self.queue_full_count:
            batch |= {"status": "failed", "errors": {"data": [{"code": "token_limit_exceeded", "message": "full"}]}}
        self.batches[batch["id"]] = batch
        is_lost, self.lose_next_create_response = self.lose_next_create_response, False
        return create_error(500) if is_lost else web.json_response(batch)

    async def list_batches(self, request):
        return web.json_response({"data": list(self.batches.values()), "has_more": False})

    async def get_batch(self, request):
        if not (batch := self.batches.get(request.match_info["id"])):
            return create_error(404, "No batch found")
        if batch["status"] == "in_progress" and not self.hold_batches:
            await self._process_batch(batch)
        return web.json_response(batch)

    async def _process_batch(self, batch):
        output_lines, error_lines, status = [], [], "completed"
        for line in reversed(self.files[batch["input_file_id"]]):
            result = {"custom_id": line["custom_id"], "response": None}
            if self.should_expire(line["body"]):
                status = "expired"
                error_lines.append(result | {"error": {"code": "batch_expired", "message": "too late"}})
                continue
            response = await self.run_script(line["body"])
            result["response"] = {"status_code": response.status, "body": json.loads(response.text)}
            (output_lines if response.status == 200 else error_lines).append(result)
        batch.update(
            status=status, output_file_id=self._store_file(output_lines), error_file_id=self._store_file(error_lines)
        )


class SlotServer(Server):
    """Serves `slot_count` requests concurrently with a fixed latency. `/window` returns and resets its statistics."""

    def __init__(self, model, slot_count, latency):
        super().__init__(models={model: model})
        self.slots = asyncio.Semaphore(slot_count)
        self.latency = latency
        self.arrival_count = self.request_count = self.start_time = self.end_time = 0
        text = "The post speaks of what can be done about it. " * 6 + "\nStance: support"
        self.response_text = json.dumps(create_completion(text))

    def create_app(self):
        app = super().create_app()
        app.router.add_get("/window", self.reset_statistics)
        return app

    async def complete_chat(self, request):
        await request.read()
        self.arrival_count += 1
        if self.arrival_count <= 2:  # The first may be a probe, long before the job.
            self.start_time = time.monotonic()
        async with self.slots:
            await asyncio.sleep(self.latency)
        self.request_count += 1
        self.end_time = time.monotonic()
        return web.Response(text=self.response_text, content_type="application/json")

    async def reset_statistics(self, request):
        statistics = {"requests": self.request_count, "seconds": self.end_time - self.start_time}
        self.arrival_count = self.request_count = self.start_time = self.end_time = 0
        self.latency = float(request.query.get("seconds", self.latency))
        return web.json_response(statistics)


def main():
    parser = argparse.ArgumentParser()
    for name, default in {"model": "m", "host": "127.0.0.1", "port": 0, "slots": 256, "seconds": 0.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options, other_arguments = parser.parse_known_args()
    if launch_log := os.environ.get("SCRIPTED_LAUNCH_LOG"):
        launch = {
            "pid": os.getpid(),
            "arguments": other_arguments,
            "host": options.host,
            "api_key": os.environ.get("OPENAI_API_KEY"),
        }
        with Path(launch_log).open("a") as file:
            print(json.dumps(launch), file=file)
    app = SlotServer(options.model, options.slots, options.seconds).create_app()
    web.run_app(
        app, host=options.host, port=options.port, print=None, backlog=1024, access_log=None, shutdown_timeout=0.1
    )


if __name__ == "__main__":
    main()

import pytest
from aiohttp import web

from stancelab import InputError, generate
from tests.helpers import create_posts
from tests.scripted import Server, create_completion


class OllamaServer(Server):
    """Has one model for each capability, which is named after it."""

    def __init__(self, script=None):
        super().__init__(script, dict.fromkeys(("completion:latest", "vision:latest", "thinking:latest")))

    def create_app(self):
        app = super().create_app()
        app.router.add_post("/api/show", self.show_model)
        return app

    async def show_model(self, request):
        return web.json_response({"capabilities": ["completion", (await request.json())["model"]]})


def test_images_go_only_to_a_model_that_reads_them(posts_file):
    with OllamaServer() as server:
        with pytest.raises(InputError, match=r"cannot see images.*--text-only"):
            generate(posts_file, f"openai:completion@{server.url}", tasks="caption")
        assert not server.bodies
        assert generate(posts_file, f"openai:completion@{server.url}", tasks="summary", limit=2).generated == 2
        assert generate(posts_file, f"openai:vision@{server.url}", tasks="caption", limit=2).generated == 2


def test_reasoning_is_kept_apart_from_the_answer():
    def respond(body):
        if body.get("reasoning_effort") == "none":
            return create_completion("Let me think", "length")
        if body["max_tokens"] < 500:
            return create_completion("", "length", reasoning="Let me think")
        return create_completion("A summary.", reasoning="Let me think.")

    with OllamaServer(respond) as server:
        table = generate(create_posts(2), f"openai:thinking@{server.url}", tasks="summary").table
    assert table["summary"].tolist() == ["A summary."] * 2

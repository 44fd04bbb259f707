"""Run requests through the `hf:` engine, and through plain transformers."""

import re

import torch
import transformers

from stancelab.backend.device import get_device
from stancelab.data.images import load_image
from stancelab.llm.engines.hf.responder import process_requests
from stancelab.llm.job import Job
from stancelab.llm.messages import Message, Request
from stancelab.utils.files import compute_digest
from tests.llm import tiny_llms

TEXTS = ["Say yes.", "Say yes. Then name three colors of the rainbow, in any order.", "A", "Count to 9."]
CHOICES = ("favor", "fair", "S", "no")


class RecordingJob(Job):
    """`follow_ups` has the request that follows the reply to a request."""

    def __init__(self, llm, follow_ups=None):
        super().__init__(llm)
        self.replies, self.failures, self.follow_ups = {}, {}, follow_ups or {}

    def create_follow_ups(self, key):
        follow_up = self.follow_ups.get(self.pending.get(key))
        return {compute_key(follow_up): follow_up} if follow_up else {}

    def store_reply(self, key, reply):
        assert key not in self.replies
        self.replies[key] = reply

    def store_failure(self, key, reason):
        self.failures[key] = reason


def compute_key(request):
    return compute_digest(repr(request))


def create_requests(model, images, **parameters):
    """Return requests of different lengths and limits, with each image and with none."""
    return [
        Request.from_prompt(text, image, **{"max_tokens": 14 - 3 * (index % 2)} | parameters)
        for image in ([*images, None] if model.accepts_images else [None])
        for index, text in enumerate(TEXTS)
    ]


def create_few_shot_requests(model, images, **parameters):
    """Return requests with a system message and examples. The last has only one of the others' two examples."""

    def create_post(text, index):
        return Message("user", (images[index], text) if model.accepts_images and index is not None else (text,))

    examples = Message("system", ("Be brief.",)), create_post("Trams!", 0), Message("assistant", ("favor",))
    all_examples = *examples, create_post("No trams.", 1), Message("assistant", ("against",))
    chats = [(*all_examples, create_post(*post)) for post in [("Buses?", 2), ("Cars.", 0), ("Boats, at last", None)]]
    return [Request(chat, **{"max_tokens": 6} | parameters) for chat in [*chats, (*examples, create_post("Hm", 1))]]


def run_requests(model, requests, follow_ups=None):
    """Return, for each request and then each of `follow_ups`, its reply or the reason for its failure."""
    job = RecordingJob(model.llm, follow_ups)
    job.pending = {compute_key(request): request for request in requests}
    process_requests(model, job.pending, job)
    keys = [*job.pending, *map(compute_key, job.follow_ups.values())]
    return [job.replies.get(key) or job.failures[key] for key in keys]


class Reference:
    """The same model in plain transformers, one request at a time."""

    def __init__(self, architecture, directory, tiles=False):
        model = tiny_llms.get_auto_class(architecture).from_pretrained(directory, use_kernels=False)
        self.model = model.to(get_device())
        self.processor = transformers.AutoProcessor.from_pretrained(directory)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        if hasattr(self.processor, "image_processor"):
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(directory, backend="pil")
            self.processor.image_processor.do_image_splitting = tiles

    def format_content(self, parts):
        if self.processor is self.tokenizer:
            return parts[0]
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": load_image(part.path)}
            for part in parts
        ]

    def encode_request(self, request):
        chat = [{"role": role, "content": self.format_content(parts)} for role, parts in request.messages]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self.processor.apply_chat_template(chat, **options).to(get_device())

    def generate_reply(self, request):
        """Return the text, whether it is truncated, and the prompt's and the reply's token counts."""
        inputs = self.encode_request(request)
        prompt_length = inputs["input_ids"].shape[1]
        token_ids = self.model.generate(**inputs, max_new_tokens=request.max_tokens)[0, prompt_length:].tolist()
        is_truncated = token_ids[-1] not in tiny_llms.STOP_IDS
        text = self.tokenizer.decode(token_ids if is_truncated else token_ids[:-1], skip_special_tokens=True)
        return text, is_truncated, prompt_length, len(token_ids)

    @torch.no_grad()
    def compute_logprobs(self, request, continuation):
        """Return [continuation, vocabulary], from one forward pass."""
        inputs = self.encode_request(request)
        suffix = torch.tensor([continuation], device=get_device())
        suffixes = {"input_ids": suffix, "attention_mask": torch.ones_like(suffix)}
        suffixes |= {name: torch.zeros_like(suffix) for name in inputs if name.endswith("token_type_ids")}
        inputs.update({name: torch.cat([inputs[name], values], 1) for name, values in suffixes.items()})
        return self.model(**inputs).logits[0, -len(continuation) - 1 : -1].log_softmax(-1)

    def score_choice(self, request, choice):
        scores = []
        for spelling in {choice, choice.capitalize()}:
            token_ids = self.tokenizer.encode(f" {spelling}", add_special_tokens=False)
            scores.append(self.compute_logprobs(request, token_ids)[range(len(token_ids)), token_ids].sum())
        return torch.stack(scores).logsumexp(0).item()


def summarize_reply(reply):
    """Return what `Reference.generate_reply` does, which omits all special tokens."""
    return re.sub("</?think>", "", reply.text), reply.is_truncated, reply.prompt_tokens, reply.completion_tokens

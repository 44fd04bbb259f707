"""`hf:MODEL`: a transformers model in this process.

`responder` drives a job. `prompts` and `tokenization` encode its requests in threads. `prefill` runs batches of
prompts as `prefix_tree`s, and `decoding` generates their replies with continuous batching. Architectures that those
do not support go through `fallback`, which calls transformers' `generate`.
"""

"""LLM engines behind one interface, and the cached runner that serves them all."""

from stancelab.llm.settings import LLM

__all__ = ["LLM"]

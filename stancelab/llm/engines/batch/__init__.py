"""The client of OpenAI's Batch API."""

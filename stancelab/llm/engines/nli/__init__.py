"""The `nli:` engine, which labels a post by testing a hypothesis for each label, and generates no text."""

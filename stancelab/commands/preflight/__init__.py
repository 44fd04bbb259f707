"""The preflight of `check --llm`: try each task on two posts, and extrapolate to the table."""

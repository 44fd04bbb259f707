"""The `Annotator`, the task registry, and the tasks that write rationales, summaries and verdicts."""

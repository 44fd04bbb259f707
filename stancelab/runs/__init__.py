"""The run record, its migrations, and comparison between runs."""

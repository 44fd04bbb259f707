import pytest


@pytest.fixture
def skip_study_report(monkeypatch):
    """Make `run` write no report, whose figures take longer than a tiny study."""
    monkeypatch.setattr("stancelab.commands.run.write_results", lambda *args, **kwargs: [])

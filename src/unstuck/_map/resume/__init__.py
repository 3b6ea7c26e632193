"""map's resume file, and which of its rows belong to a run."""

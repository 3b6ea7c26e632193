"""Gathers facts about any process."""

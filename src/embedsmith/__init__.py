"""Tune, evaluate, export and serve retrieval models."""

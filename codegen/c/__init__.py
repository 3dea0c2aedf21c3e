"""Writes lowered IR as C."""

"""Automatic scheduling."""

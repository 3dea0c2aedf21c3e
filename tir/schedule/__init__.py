"""Schedules, traces and the checked primitives."""

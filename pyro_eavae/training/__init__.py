"""Presets, schedules, the warm start, the step and the loop."""

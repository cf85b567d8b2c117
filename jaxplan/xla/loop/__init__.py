"""Loops on the device: one primitive that owns its gradient and its batching."""

"""Turns a confirmed kernel into a wheel. Only `inspection` imports torch, and it runs in a sandbox."""

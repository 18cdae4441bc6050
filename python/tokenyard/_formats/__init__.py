"""Packed expert weights."""

"""This package holds packed expert weights."""

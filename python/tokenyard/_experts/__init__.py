"""This package holds the expert layer."""

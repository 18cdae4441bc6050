"""This package routes, plans and moves tokens."""

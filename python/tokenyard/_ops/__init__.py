"""Routing, planning and movement."""

"""Scheduling the user's loops and branches."""

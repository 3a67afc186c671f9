"""Runs plans on a session's storages, through its back end."""

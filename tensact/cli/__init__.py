"""The `tensact` command."""

"""The stress tester behind `tensact stress`."""

__all__: list[str] = []

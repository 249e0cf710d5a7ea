"""Averages that follow a changing machine."""


class MovingRate:
    """Seconds per unit, where a sample counts by its size and older samples fade."""

    def __init__(self, fade: float = 0.9) -> None:
        self._fade = fade
        self._seconds = self._units = 0.0

    def add(self, seconds: float, units: float = 1) -> None:
        self._seconds = self._seconds * self._fade + seconds
        self._units = self._units * self._fade + units

    @property
    def value(self) -> float:
        return max(self._seconds, 0.0) / self._units if self._units else 0.0

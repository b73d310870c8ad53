"""What a run is to do: its settings, their automatic values, and its schedule."""

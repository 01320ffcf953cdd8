"""A run's output for people: metrics, warnings, the console, trackers and the report page."""

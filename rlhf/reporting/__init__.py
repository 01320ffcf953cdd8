"""What a run tells people: metrics, warnings, the console, trackers and the report page."""

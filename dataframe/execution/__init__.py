"""Plans, schedules and computes chunks of rows."""

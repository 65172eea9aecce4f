"""Starting a Prefect server, and keeping schedules and automations on it."""

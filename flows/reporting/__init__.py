"""What people see of a run: the console, the HTML report and the Prefect UI's artifacts."""

"""Makes the report of a job: one HTML page that needs no network and runs no script."""

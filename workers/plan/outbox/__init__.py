"""A job's outbox, which is what MLflow or its webhook does not have yet, and its transitions.

It leaves by three lanes, none of which waits for another: points, uploads and notices.
"""

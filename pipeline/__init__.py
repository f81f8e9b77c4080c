"""The RL itself. Nothing here knows about queues, ledgers or trackers."""

"""The `code` reward: finds the code in a response, and runs it against its row's tests."""

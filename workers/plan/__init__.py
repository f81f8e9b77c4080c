"""A job's state, and the rules by which it changes. Nothing here does I/O.

A transition is a function of a job's state and the time, which edits the state in place. The
ledger applies one atomically, and applies it again if the reply was lost, so each is safe to
repeat. A unit goes through those of `entering`, `claiming` and then `committing` or `failing`.
Those of the job as a whole are in `control`.

The ledger fetches only the units that a transition asks for. So one that runs for each batch must
never go through all of `state.units`, and must leave the rest of the state as it is.
"""

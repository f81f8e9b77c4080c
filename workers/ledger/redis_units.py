"""A job's table of units in Redis, of which only what is asked for is fetched or written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from rollq.workers.ledger.redis_keys import JobKeys, claim_name
from rollq.workers.ledger.redis_scripts import Command, Moment, pairs_of
from rollq.workers.plan.leases import WITHOUT_EXPIRY
from rollq.workers.plan.units import Lane, Span, Unit, Units, UnitState

_SPAN = TypeAdapter(Span)


class _Fetched(NamedTuple):
    """A unit as Redis had it: its text, and what its indexes were made from."""

    text: str = ""
    is_unfinished: bool = False
    output: str | None = None
    claim: str | None = None
    expires: float | None = None


class RedisUnits(Units):
    """A view of a job's units, with the edits that one transition has made to them."""

    def __init__(
        self, keys: JobKeys, now: Moment, query: Callable[[Sequence[Command]], list[Any]]
    ) -> None:
        super().__init__()
        self._keys = keys
        self._now = now
        self._query = query
        self._fetched: dict[Unit, _Fetched] = {}
        # Those that were asked for by name, on which the transition's outcome may depend.
        self._asked_for: set[Unit] = set()
        self._has_all = False
        self._spans_dropped_up_to: int | None = None
        self.is_cleared = False

    def __getitem__(self, unit: Unit) -> UnitState:
        self._fetch(unit)
        return self._entries[unit]

    def __setitem__(self, unit: Unit, entry: UnitState) -> None:
        # If it is there after all, the write is refused. So a new unit costs no read.
        self._fetched.setdefault(unit, _Fetched())
        self._entries[unit] = entry

    def __delitem__(self, unit: Unit) -> None:
        self._fetch(unit)
        del self._entries[unit]

    def __iter__(self) -> Iterator[Unit]:
        self._fetch_all()
        return super().__iter__()

    def __len__(self) -> int:
        self._fetch_all()
        return super().__len__()

    def clear(self) -> None:
        super().clear()
        self._fetched.clear()
        self._has_all = True
        self.is_cleared = True

    def outputs(self) -> set[str]:
        self._fetch_all()
        return super().outputs()

    def unfinished(self) -> list[Unit]:
        self._fetch_all()
        return super().unfinished()

    def count_unfinished(self, lanes: Sequence[Lane]) -> int:
        if self._has_all:
            return super().count_unfinished(lanes)
        keys = self._keys
        counts = self._query([("ZCOUNT", keys.unfinished(s), low, high) for s, low, high in lanes])
        count = int(sum(counts))
        # Redis does not have this transition's edits yet.
        for unit, fetched in self._fetched.items():
            if any(lane.has(unit) for lane in lanes):
                entry = self._entries.get(unit)
                count += (entry is not None and not entry.output) - fetched.is_unfinished
        return count

    def first_waiting(self, lane: Lane) -> Unit | None:
        # Those that are here already may have been edited, so it looks one further.
        limit = ("LIMIT", 0, len(self._fetched) + 1)
        waiting = self._keys.waiting(lane.stage)
        (found,) = self._query([("ZRANGEBYSCORE", waiting, lane.first, lane.last, *limit)])
        for key in found:
            self._fetch(Unit.from_key(key.decode()))
        return super().first_waiting(lane)

    def lapsed(self, now: float) -> list[Unit]:
        (names,) = self._query([("ZRANGEBYSCORE", self._keys.claims, "-inf", self._to_clock(now))])
        for name in names:
            key, _fence = name.decode().split(" ", 1)
            self._fetch(Unit.from_key(key))
        return super().lapsed(now)

    def spans_of(self, step: int) -> list[Span]:
        (texts,) = self._query([("ZRANGEBYSCORE", self._keys.spans, step, step)])
        spans = [*map(_SPAN.validate_json, texts), *super().spans_of(step)]
        return sorted(spans, key=lambda span: span.end)

    def drop_spans(self, up_to: int) -> None:
        super().drop_spans(up_to)
        self._spans_dropped_up_to = up_to

    def changes(self) -> tuple[dict[str, str], list[Command]]:
        """Returns the entries that must still be as they were read, and the commands for the edits.

        Raises ValueError if an entry could not be read back.
        """
        keys = self._keys
        expected = {}
        commands: list[Command] = [("UNLINK", *keys.of_units())] if self.is_cleared else []
        for unit, fetched in self._fetched.items():
            edits = self._edits(unit, fetched)
            commands += edits
            if (edits or unit in self._asked_for) and not self.is_cleared:
                expected[unit.key] = fetched.text
        if self._spans_dropped_up_to is not None:
            commands.append(("ZREMRANGEBYSCORE", keys.spans, "-inf", self._spans_dropped_up_to))
        for step, spans in self._spans.items():
            commands += [("ZADD", keys.spans, step, _SPAN.dump_json(s).decode()) for s in spans]
        return expected, commands

    def _fetch(self, unit: Unit) -> None:
        if self._has_all or unit in self._fetched:
            return
        (text,) = self._query([("HGET", self._keys.units, unit.key)])
        self._asked_for.add(unit)
        self._keep(unit, text, lambda name: self._query([("ZSCORE", self._keys.claims, name)])[0])

    def _fetch_all(self) -> None:
        if self._has_all:
            return
        keys = self._keys
        texts, ends = self._query(
            [("HGETALL", keys.units), ("ZRANGE", keys.claims, 0, -1, "WITHSCORES")]
        )
        end_of = pairs_of(ends).get
        for key, text in pairs_of(texts).items():
            unit = Unit.from_key(key)
            if unit not in self._fetched:
                self._keep(unit, text, end_of)
        self._has_all = True

    def _keep(self, unit: Unit, text: bytes | None, end_of: Callable[[str], bytes | None]) -> None:
        """Takes a fetched entry in. `end_of` gives the end of a claim, on the clock of leases."""
        if not text:
            self._fetched[unit] = _Fetched()
            return
        entry = UnitState.model_validate_json(text)
        fetched = _Fetched(text.decode(), not entry.output, entry.output)
        if entry.lease:
            claim = claim_name(unit, entry.lease.fence)
            end = end_of(claim)
            # With none, the claim has ended since its entry was read.
            entry.lease.expires = self._now.to_time(float(end)) if end else self._now.time
            fetched = fetched._replace(claim=claim, expires=entry.lease.expires)
        self._fetched[unit] = fetched
        self._entries[unit] = entry

    def _edits(self, unit: Unit, fetched: _Fetched) -> list[Command]:
        """Returns the commands that bring a unit, its indexes and its batch up to date."""
        keys = self._keys
        entry = self._entries.get(unit)
        lease = entry.lease if entry else None
        claim = claim_name(unit, lease.fence) if lease else None
        commands: list[Command] = []
        if fetched.claim and fetched.claim != claim:
            commands.append(("ZREM", keys.claims, fetched.claim))
        if lease and claim and (claim, lease.expires) != (fetched.claim, fetched.expires):
            commands.append(("ZADD", keys.claims, self._to_clock(lease.expires), claim))
        text = entry.model_dump_json(exclude_defaults=True, context=WITHOUT_EXPIRY) if entry else ""
        if text == fetched.text:
            return commands
        if entry:
            UnitState.model_validate_json(text)
            commands.append(("HSET", keys.units, unit.key, text))
        else:
            commands.append(("HDEL", keys.units, unit.key))
        commands.append(("HDEL", keys.picked, unit.key))
        memberships = {
            keys.waiting(unit.stage): entry is not None and entry.is_waiting,
            keys.unfinished(unit.stage): entry is not None and not entry.output,
        }
        for index, is_member in memberships.items():
            add: Command = ("ZADD", index, unit.order, unit.key)
            commands.append(add if is_member else ("ZREM", index, unit.key))
        output = entry.output if entry else None
        if fetched.output and fetched.output != output:
            commands.append(("UNLINK", keys.batch(fetched.output)))
        if output and output != fetched.output:
            commands.append(("PERSIST", keys.batch(output)))
        return commands

    def _to_clock(self, time: float) -> str:
        return f"{self._now.to_clock(time):.6f}"

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rollq.pipeline.metrics.histogram import LARGEST, MAX_BINS, Histogram, histogram_of, merged

VALUES = [st.integers(0, 20), st.integers(0, 16_000), st.floats(-LARGEST, LARGEST)]
STEPS = st.one_of(
    st.lists(st.lists(one, min_size=size, max_size=2 * size), min_size=1, max_size=4)
    for one in VALUES
    for size in (1, 40)
)


@given(STEPS)
def test_stored_steps_merge_into_the_histogram_of_all_their_values(steps):
    stored = [Histogram.model_validate_json(histogram_of(one).model_dump_json()) for one in steps]
    whole = merged(stored)
    values = [value for one in steps for value in one]
    assert whole == histogram_of(values)
    assert (whole.low, whole.high, whole.total) == (min(values), max(values), len(values))
    assert len(whole.counts) <= MAX_BINS + 1
    if len(set(values)) <= MAX_BINS:
        assert whole.counts == Counter(values)
    else:
        for start, count in whole.counts.items():
            assert count == sum(start <= value < start + whole.width for value in values)

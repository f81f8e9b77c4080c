TIMES_OUT = """
from tests.processes.services import wait_until

def test_waits(tmp_path):
    (tmp_path / "workers.log").write_text("the first " + "line\\n" * 100 + "the " + "last line")
    wait_until(lambda: False, seconds=0)
"""


def test_a_wait_that_times_out_shows_the_end_of_the_workers_log(pytester):
    pytester.makepyfile(TIMES_OUT)
    result = pytester.runpytest_inprocess("-p", "tests.processes.failure_logs")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*waited 0 s in vain*", "*End of *workers.log*", "the last line"])
    result.stdout.no_fnmatch_line("the first line")

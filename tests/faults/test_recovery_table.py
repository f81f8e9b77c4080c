"""Names the tests of each row of the table in docs/recovery.md, so that no row is without one."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHAOS = "one_fault_of_each_kind_changes_no_weight_and_no_metric"
COMMANDS = "a_failover_undoes_no_command_in_silence"
# By the first words of a row.
TESTS = {
    "a worker is killed": [CHAOS, "hosts_that_share_only_redis_s3_and_mlflow_outlast_a_partition"],
    "that worker held": [CHAOS, "a_job_outlasts_its_updater_and_is_logged_once_mlflow_answers"],
    "a worker or one of its children": [
        "a_rewards_subprocess_ends_when_the_reward_crashes",
        "a_rewards_subprocess_ends_with_its_worker",
        "what_a_rank_starts_ends_when_the_rank_is_killed",
    ],
    "SIGTERM": ["jobs_run_side_by_side_and_sigterm_hands_work_back_with_a_checkpoint"],
    "a worker stays alive": [
        "a_sick_worker_stands_aside_and_costs_the_job_nothing",
        "a_sick_worker_is_named_fails_its_health_check_and_comes_back_once_it_is_well",
    ],
    "one of a worker's": ["a_job_outlasts_a_killed_rank_and_a_killed_node_and_ends_on_one_rank"],
    "a worker's GPU": [
        "after_an_illegal_address_the_worker_exits_and_another_finishes_the_job",
        "the_first_gpu_that_breaks_in_a_unit_is_free_and_the_next_counts",
    ],
    "a reward's process": [
        "a_job_whose_reward_is_killed_while_it_loads_finishes",
        "a_lone_rollout_whose_process_is_killed_is_tried_again",
    ],
    "a unit hangs": [
        "a_hung_unit_meets_its_deadline_and_its_worker_goes_on",
        "a_unit_that_hangs_is_stopped_while_its_worker_retries_mlflow",
        "a_worker_that_cannot_stop_a_hung_unit_exits",
    ],
    "a unit raises": [
        "a_broken_job_fails_with_its_cause_once_every_able_worker_has_tried",
        "a_unit_that_keeps_killing_its_worker_fails_the_job",
        "an_outage_or_a_hand_back_is_no_attempt",
    ],
    "a reward fails": [
        "a_reward_that_hangs_pauses_the_job_unless_its_worker_is_broken",
        "a_job_with_no_scores_pauses_at_a_checkpoint",
    ],
    "a log-prob": [
        "a_worker_skips_the_nan_that_an_inline_run_skips",
        "what_is_not_finite_never_reaches_the_weights",
    ],
    "the hub": [
        "on_offline_workers_a_job_waits_and_one_with_its_weights_runs",
        "a_server_that_is_not_there_is_waited_for_and_costs_no_rollout",
    ],
    "Redis restarts": [CHAOS, "a_worker_that_starts_before_redis_waits_and_says_for_what"],
    "Redis [fails over]": ["a_job_goes_on_through_a_failover_of_valkey_that_loses_steps", COMMANDS],
    "Redis loses a batch": ["a_batch_that_redis_loses_is_made_again"],
    "Redis's clock": ["a_lease_lasts_its_time_though_the_clock_is_set"],
    "Redis is wiped": ["after_redis_is_wiped_the_store_alone_finishes_the_job", COMMANDS],
    "Redis loses a removal": [COMMANDS],
    "Redis or the store is full": [
        "a_full_redis_pauses_the_job_and_nothing_is_lost",
        "a_full_disk_pauses_the_job_and_nothing_is_lost",
    ],
    "the store's server": [
        "a_remote_store_that_is_full_pauses_and_one_that_is_away_is_waited_for",
        "a_worker_with_another_store_fails_no_job",
    ],
    "MLflow is away": [
        "a_job_outlasts_its_updater_and_is_logged_once_mlflow_answers",
        "a_run_that_ends_while_mlflow_is_away_names_the_command_that_logs_it",
    ],
    "MLflow refuses": ["a_refused_artifact_is_a_warning_in_its_own_words_and_sync_uploads_it"],
    "the MLflow run": ["a_run_that_was_deleted_is_replaced_by_one_with_the_whole_history"],
    "a message": ["repeated_and_lost_messages_change_nothing"],
    "`rollq run`": [
        "ctrl_c_leaves_no_process_and_a_job_that_can_be_exported_and_resumed",
        "a_dead_worker_is_replaced_and_all_die_with_a_killed_run",
    ],
    "`state.json`": ["a_corrupt_copy_of_the_ledger_is_written_again"],
    "a checkpoint": ["a_corrupt_checkpoint_is_named_and_the_one_before_is_used"],
    "other stored data": [
        "other_corrupt_data_fails_the_job_by_name_until_it_is_restored",
        "corrupt_or_newer_data_is_refused_by_name",
    ],
}


def test_every_row_has_tests_and_they_exist():
    table = (ROOT / "docs/recovery.md").read_text().split("|---|\n")[1].split("\n\n")[0]
    rows = [line.removeprefix("| ") for line in table.splitlines()]
    assert [row[: len(start)] for row, start in zip(rows, TESTS, strict=True)] == list(TESTS)
    code = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    named = {name for names in TESTS.values() for name in names}
    assert named - set(re.findall(r"^def test_(\w+)", code, re.MULTILINE)) == set()

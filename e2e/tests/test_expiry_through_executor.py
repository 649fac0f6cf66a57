"""The expiry tests that turn on the executor, again: over mutual TLS, from an operator whose keys only read."""

import pytest
from test_expiry import (  # noqa: F401
    test_abandoned_uploads_are_aborted_by_prefix_and_in_their_own_bucket_alone,
    test_an_action_takes_what_it_should_once_and_nothing_outside_its_prefix,
    test_an_unversioned_object_on_seaweedfs_goes_by_a_conditional_delete,
    test_awkward_keys_expire_under_their_own_names,
    test_in_a_suspended_bucket_the_marker_destroys_the_null_version_alone,
    test_locked_versions_are_skipped_and_counted_and_governance_is_not_bypassed,
    test_one_locked_version_leaves_the_whole_key_to_an_all_versions_rule,
)
from test_expiry_cases import (  # noqa: F401
    test_a_key_that_changes_after_the_listing_stays_readable,
    test_a_marker_whose_reply_was_lost_is_not_written_twice,
    test_a_write_that_overtakes_the_delete_stays_readable,
    test_nothing_listed_under_an_old_policy_is_deleted,
    test_status_shows_a_new_generation_only_after_the_deletes_in_flight_have_ended,
)

from harness.executor import ExecutorNamespace


@pytest.fixture
def ns(bare_ns, operator, start_executor):
    return ExecutorNamespace(bare_ns, lambda pool, user: start_executor(pool, user, audit=operator.stdout_path))


@pytest.fixture
def store(seaweedfs):
    """Orders cross the wire in the same form for every store, and the imported tests have run on both."""
    return seaweedfs

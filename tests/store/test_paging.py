"""Paging by primary key gives each row once, whatever happens to the rows meanwhile."""

from operator import itemgetter

import pytest
from django.utils import timezone

from durable_agent.models import Activity, paging

pytestmark = pytest.mark.usefixtures("database")


def create(count):
    now = timezone.now()
    return [Activity.objects.create(action="pause", created_at=now).pk for _ in range(count)]


@pytest.mark.parametrize(
    ("count", "sizes"), [(0, []), (2, [2]), (3, [3]), (4, [3, 1]), (6, [3, 3])]
)
def test_each_batch_takes_one_query_and_so_does_the_end(
    database, django_assert_num_queries, count, sizes
):
    pks = create(count)
    with django_assert_num_queries(len(sizes) + 1, using=database):
        batches = list(paging.batches(Activity.objects.all(), 3))
    assert [len(batch) for batch in batches] == sizes
    assert [row.pk for batch in batches for row in batch] == pks


def test_instances_keys_and_tuples_all_come_in_the_order_of_the_primary_key():
    pks, rows = create(3), Activity.objects.order_by("-pk")
    assert [row.pk for row in paging.each(rows, 2)] == pks
    assert list(paging.pk_batches(rows, 2)) == [pks[:2], pks[2:]]
    tuples = paging.batches(rows.values_list("action", "pk"), 2, pk_of=itemgetter(1))
    assert [row for batch in tuples for row in batch] == [("pause", pk) for pk in pks]


@pytest.mark.parametrize(
    "handle",
    [Activity.delete, lambda row: Activity.objects.filter(pk=row.pk).update(action="unpause")],
    ids=["deleted", "changed"],
)
def test_no_row_is_skipped_when_earlier_ones_stop_matching(handle):
    pks, seen = create(5), []
    for row in paging.each(Activity.objects.filter(action="pause"), 2):
        seen.append(row.pk)
        handle(row)
    assert seen == pks


def test_a_later_batch_has_the_rows_that_match_by_then():
    first, second, deleted, changed, untouched = create(5)
    batches = paging.pk_batches(Activity.objects.filter(action="pause"), 2)
    assert next(batches) == [first, second]
    Activity.objects.filter(pk=deleted).delete()
    Activity.objects.filter(pk=changed).update(action="unpause")
    [added] = create(1)
    assert list(batches) == [[untouched, added]]

"""What the page outside the admin holds for a user whose session has ended."""

import pytest

from tests.admin.conftest import visitor  # noqa: F401  A fixture.
from tests.admin.pages import Page
from tests.admin.reviews import asked, decided


@pytest.mark.django_db(transaction=True)
def test_what_one_user_typed_is_not_given_to_the_next_who_signs_in(visitor):  # noqa: F811
    ada, bob = visitor("decide_approval"), visitor("decide_approval")
    address = f"/durable/approvals/{asked().pk}/"
    form = {**ada.open(address).forms[None], "note": "Only mine."}
    ada.client.logout()

    held = Page(ada.client.post(address, form))
    after = Page(bob.client.post(address, held.forms[None], follow=True))

    assert ("Only mine." in held.html, "Only mine." in after.html) == (True, False)
    assert (after.status, decided()) == (200, [])

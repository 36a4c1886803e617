import pytest

from durable_agent import PaidTask, SendTask, StepTask, current
from tests.support.provider import provider


def add(number: int) -> int:
    provider.call("add", number)
    return number + 1


def pay(number: int) -> int:
    provider.call("pay", number)
    current().spend(usd=0.25, tokens=7)
    return number + 1


def send(number: int) -> int:
    return provider.call("send", number)


@pytest.fixture(name="add")
def add_step(task):
    return task(StepTask, add, ignore_result=True)


@pytest.fixture(name="pay")
def pay_step(task):
    return task(PaidTask, pay, ref=str, ignore_result=True)


@pytest.fixture(name="send")
def send_step(task):
    return task(SendTask, send, review=None, ref=str, ignore_result=True)
